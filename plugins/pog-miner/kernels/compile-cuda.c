// compile-cuda sm_NN|compute_NN OUTPUT: compiles entries.cu with NVRTC, which needs no toolkit.
#include <nvrtc.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    if (count != 3) return 2;
    char target[64];
    snprintf(target, sizeof target, "--gpu-architecture=%s", words[1]);
    const char *options[] = {target, "--include-path=.", "--diag-suppress=177",
                             "--ptxas-options=--warn-on-spills"};
    nvrtcProgram program;
    nvrtcCreateProgram(&program, "#include \"entries.cu\"", "pog.cu", 0, NULL, NULL);
    nvrtcResult result = nvrtcCompileProgram(program, sizeof options / sizeof *options, options);

    size_t size;
    nvrtcGetProgramLogSize(program, &size);
    char *log = malloc(size);
    nvrtcGetProgramLog(program, log);
    fputs(log, stderr);
    if (result != NVRTC_SUCCESS) return 1;

    int is_machine_code = words[1][0] == 's';
    (is_machine_code ? nvrtcGetCUBINSize : nvrtcGetPTXSize)(program, &size);
    char *code = malloc(size);
    (is_machine_code ? nvrtcGetCUBIN : nvrtcGetPTX)(program, code);
    FILE *out = fopen(words[2], "wb");
    return !out || fwrite(code, 1, size, out) != size || fclose(out);
}
