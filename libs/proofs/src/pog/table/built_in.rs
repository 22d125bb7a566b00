//! The figures of `config.yaml` in github.com/neuralinternet/SN27 at acd7f630, which is under the
//! MIT licence, Copyright (c) 2023 Opentensor.

/// Each model has its FP16 and FP32 TFLOPS and usable GB of VRAM, and then its score.
pub const MODELS: [(&str, [f64; 3], f64); 19] = [
    ("NVIDIA B200", [1205.0, 67.2, 68.72], 5.0),
    ("NVIDIA H200", [610.0, 49.6, 68.72], 4.0),
    ("NVIDIA H100 80GB HBM3", [570.0, 49.0, 34.36], 3.3),
    ("NVIDIA H100", [330.0, 37.2, 34.36], 2.8),
    ("NVIDIA A100-SXM4-80GB", [238.8, 18.2, 34.36], 1.9),
    ("NVIDIA A100 80GB PCIe", [197.0, 16.9, 34.36], 1.7),
    ("NVIDIA A100-SXM4-40GB", [257.0, 18.2, 17.18], 1.3),
    ("NVIDIA GeForce RTX 5090", [220.0, 65.0, 17.18], 0.92),
    ("NVIDIA L40s", [171.0, 35.5, 17.18], 0.9),
    ("NVIDIA L40", [116.0, 27.0, 17.18], 1.0),
    ("NVIDIA RTX 6000 Ada Generation", [112.0, 26.0, 17.18], 0.83),
    ("NVIDIA RTX A6000", [48.5, 21.28, 17.18], 0.75),
    ("NVIDIA RTX A5000", [60.0, 15.8, 8.59], 0.26),
    ("NVIDIA RTX A4500", [44.0, 14.3, 8.59], 0.0),
    ("NVIDIA RTX 4000 Ada Generation", [70.0, 14.6, 8.59], 0.0),
    ("NVIDIA A40", [40.0, 22.8, 17.18], 0.0),
    ("NVIDIA RTX 4090", [157.0, 48.5, 8.59], 0.68),
    ("NVIDIA GeForce RTX 3090", [66.4, 21.7, 8.59], 0.0),
    ("NVIDIA L4", [51.0, 9.0, 8.59], 0.0),
];

pub const TOLERANCE_PAIRS: [(&str, &str); 5] = [
    ("NVIDIA L40", "NVIDIA RTX 6000 Ada Generation"),
    ("NVIDIA RTX 4000 Ada Generation", "NVIDIA RTX A5000"),
    ("NVIDIA A100 80GB PCIe", "NVIDIA A100-SXM4-80GB"),
    ("NVIDIA H100 80GB HBM3", "NVIDIA H100"),
    ("NVIDIA A40", "NVIDIA RTX A6000"),
];
