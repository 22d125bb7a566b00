// Mirrors on a tiled floor. It uses no jitter, so each pixel comes out the same in every run.
#version 3.7;
global_settings { assumed_gamma 1 max_trace_level 8 }

camera { location <0, 7, -7> look_at <0, 0, 0.5> right x * image_width / image_height }
light_source { <-6, 9, -4>, rgb 0.8 area_light 3 * x, 3 * z, 9, 9 }
light_source { <7, 6, -2>, rgb <0.4, 0.35, 0.3> area_light 2 * y, 2 * z, 9, 9 }
background { rgb <0.3, 0.45, 0.8> }

plane { y, 0 pigment { checker rgb 0.85, rgb 0.25 } finish { reflection 0.15 } }
sphere { <0, 1.5, 0.5>, 1.5 pigment { rgb 0.2 } finish { reflection 0.8 specular 1 } }
#for (Ball, 0, 11)
    sphere {
        <3.2, 0.65, 0>, 0.65 rotate y * 30 * Ball translate z * 0.5
        pigment { rgb <0.5 + sin(Ball * pi / 6) / 2, 0.5 + sin(Ball * pi / 6 + 2) / 2, 0.5 + sin(Ball * pi / 6 + 4) / 2> }
        finish { reflection 0.25 specular 0.6 }
    }
#end
