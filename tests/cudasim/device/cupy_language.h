// What CuPy's own kernels need on top of cuda_language.h: mostly the maths library.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <initializer_list>

#include "cuda_language.h"
