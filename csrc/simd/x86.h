// The x86 intrinsics or, for testing on a CPU that lacks them, a model of them.
#pragma once

// GCC 12 warns of the operands that its own AVX-512 intrinsics leave undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#ifdef CB_EMULATED
#include "emulation/intrinsics.h"
#define CB_IN_REGISTER(x)
#else
// Keeps GCC from reordering a chain of sums into a tree, which spills the tile.
#define CB_IN_REGISTER(x) asm("" : "+v"(x))
#endif
