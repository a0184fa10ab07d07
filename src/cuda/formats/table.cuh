// Every format.
#pragma once

#include "cuda/formats/floats.cuh"
#include "cuda/formats/fp8.cuh"
#include "cuda/formats/int4.cuh"
#include "cuda/formats/int8.cuh"
#include "cuda/formats/mxfp4.cuh"
#include "cuda/formats/nvfp4.cuh"
