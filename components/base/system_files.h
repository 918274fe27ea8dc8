// Reads Linux's files of figures, also when the process has no descriptor left.
#pragma once

#include <sstream>
#include <string>

namespace mmgp::os {

// The last text of a setting is remembered. A gauge changes all the time, so its file is kept open.
enum class FileKind { kSetting, kGauge };

// Empty if the file is missing.
std::istringstream read_system_file(const std::string& path, FileKind kind);

}  // namespace mmgp::os
