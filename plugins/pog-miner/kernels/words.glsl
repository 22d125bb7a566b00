// The few words in which GLSL differs from CUDA C++. `words.h` has the other side.
#extension GL_EXT_buffer_reference2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types : require

#define u64 uint64_t
#define i64 int64_t
#define uint4 uvec4

#define FUNCTION
#define INOUT inout
#define UNROLL [[unroll]]
#define SHARED shared
#define BARRIER() barrier()

layout(buffer_reference, std430, buffer_reference_align = 16) buffer AlignedWords { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Longs { u64 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Reals { float at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Quads { uvec4 at[]; };

// Sums of addresses, since an index times a size would wrap at 4 GiB.
#define WORD(address, index) Words((address) + 4 * u64(index)).at[0]
#define LONG(address, index) Longs((address) + 8 * u64(index)).at[0]
#define REAL(address, index) Reals((address) + 4 * u64(index)).at[0]
#define QUAD(address, index) Quads((address) + 16 * u64(index)).at[0]
#define MAKE_QUAD uvec4
