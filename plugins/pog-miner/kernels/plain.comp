#version 460
// SUM is float, which is exact, or float16_t, which serves only to measure a rate.
#extension GL_GOOGLE_include_directive : require
#include "words.glsl"
#include "layout.h"
#include "staging.h"

#define PLAIN multiply
#define ADD_FOUR ADD_FOUR_REALS
#include "plain.h"

layout(local_size_x = 256) in;
layout(push_constant, std430) uniform Given { Arguments given; };

void main() {
    multiply(given, gl_WorkGroupID.x, gl_LocalInvocationID.x);
}
