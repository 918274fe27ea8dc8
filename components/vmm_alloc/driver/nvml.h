// NVIDIA's management library, which sees all processes. It is loaded at first use, and may be missing.
#pragma once

#include <array>
#include <optional>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp::nvml {

using Uuid = std::array<unsigned char, 16>;

std::optional<Bytes> free_memory(const Uuid& gpu);
std::optional<OtherProcessUsage> other_process_usage(const Uuid& gpu);

}  // namespace mmgp::nvml
