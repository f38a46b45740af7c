// What CuPy's own kernels need on top of cuda_language.h: mostly the maths library.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <initializer_list>

#include "cuda_language.h"

// NVIDIA's float16 and bfloat16 headers work on the host, but would include vector types that need
// the full toolkit. Those of cuda_language.h serve instead.
#define __VECTOR_TYPES_H__
#define __VECTOR_FUNCTIONS_H__
#define __CUDACC_VER_MAJOR__ 12
