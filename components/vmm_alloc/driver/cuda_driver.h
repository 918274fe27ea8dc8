#pragma once

#include <memory>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp {

// Loads libcuda, or throws std::runtime_error. The driver starts at the first call and not before: until then the
// process may still fork, or change CUDA_VISIBLE_DEVICES.
std::unique_ptr<Driver> load_cuda_driver();

}  // namespace mmgp
