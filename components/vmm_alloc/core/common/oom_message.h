// The message of an out-of-memory error.
#pragma once

#include <optional>
#include <string>

#include "components/vmm_alloc/driver/driver.h"

namespace mmgp {

struct Shortage {
  int device = 0;
  Bytes request = 0;
  Bytes total = 0;
  Bytes free = 0;
  std::optional<Bytes> limit;
  Bytes live = 0;
  Bytes reserved = 0;
  Bytes spilled = 0;
  Bytes asleep = 0;
  Bytes stranded = 0;
  std::optional<OtherProcessUsage> others;
  bool spill_would_help = false;
  std::string refusal;  // Why RAM did not help.
  std::string holders;  // Sentences on who holds the memory.
};

// Libraries know the error by its first words, which are PyTorch's.
std::string oom_message(const Shortage& shortage);
std::string in_words(Bytes bytes);

}  // namespace mmgp
