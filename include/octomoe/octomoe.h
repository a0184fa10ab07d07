// The whole C++ interface.
#pragma once

#include "octomoe/error.h"
#include "octomoe/experts.h"
#include "octomoe/router.h"
#include "octomoe/send.h"
#include "octomoe/sort.h"
#include "octomoe/system.h"
#include "octomoe/tensor.h"
#include "octomoe/tuning.h"
#include "octomoe/weight.h"
