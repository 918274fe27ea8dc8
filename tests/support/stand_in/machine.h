// The machine behind the stand-in for libcuda and the CUDA runtime: simulated GPUs that hold real bytes.
#pragma once

#include <atomic>
#include <cstdlib>

#include "components/vmm_alloc/sim/gpu.h"

namespace stand_in {

constexpr int kFirstLuid = 4711;

inline long setting(const char* name, long otherwise) {
  const char* text = std::getenv(name);
  return text ? std::strtol(text, nullptr, 10) : otherwise;
}

struct Machine {
  static mmgp::sim::Options options() {
    mmgp::sim::Options chosen;
    chosen.devices = static_cast<int>(setting("STAND_IN_DEVICES", 1));
    chosen.vram = static_cast<mmgp::Bytes>(setting("STAND_IN_VRAM_MIB", 1024)) * mmgp::MiB;
    chosen.ram_pages = setting("STAND_IN_RAM_PAGES", 1) != 0;
    chosen.device_events = setting("STAND_IN_VERSION", 13000) >= 12050;
    chosen.oversubscribes = setting("STAND_IN_OVERSUBSCRIBES", 0) != 0;
    if (const long most = setting("STAND_IN_MOST_PINNED_MIB", 0))
      chosen.most_pinned = static_cast<mmgp::Bytes>(most) * mmgp::MiB;
    chosen.is_eager = setting("STAND_IN_EAGER", 0) != 0;
    chosen.backed = true;
    return chosen;
  }

  mmgp::sim::Gpu gpu{options()};
  // Another library's cache on device 0, which it gives up when it sees an ordinary allocation fail.
  std::atomic<mmgp::Address> neighbour{};
  std::atomic<int> faults{0};  // How many calls have been made to fail.
  std::atomic<bool> started{false};
  std::atomic<unsigned> contexts{0};  // A bit for each device.
};

// It is never destroyed, because PyTorch calls the runtime from its static destructors.
inline Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

inline mmgp::sim::Gpu& gpu() { return machine().gpu; }

inline int visible_devices() { return setting("STAND_IN_HIDDEN", 0) ? 0 : Machine::options().devices; }

// The device whose context is current in this thread, or -1.
inline thread_local int current_context = -1;

inline int current_device() { return std::max(current_context, 0); }

}  // namespace stand_in
