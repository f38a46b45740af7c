// All that CuPy's complex numbers take from Thrust. The real header needs the CUDA toolkit.
#pragma once

#define THRUST_NAMESPACE_BEGIN namespace thrust {
#define THRUST_NAMESPACE_END }
