#version 460
#extension GL_GOOGLE_include_directive : require
#include "words.glsl"
#include "layout.h"
#include "hashes.h"
#include "steps.h"

layout(local_size_x = 128) in;
layout(constant_id = 0) const uint WANTED = 0;
layout(push_constant, std430) uniform Given { Arguments given; };

#define RUN_IF_WANTED(number, name) if (WANTED == number) name(given, given.first + gl_GlobalInvocationID.x);

void main() {
    if (gl_GlobalInvocationID.x >= given.count) return;
    EACH_STEP(RUN_IF_WANTED)
}
