// What the encoder's and the decoder's kernels share. Thread blocks are one-dimensional.
#pragma once

#include "common_bytes.cuh"
#include "common_crc.cuh"
#include "common_scan.cuh"
