// Reads Linux's /proc and /sys files, even when the process has no file descriptor left.
#pragma once

#include <sstream>
#include <string>

namespace mmgp::os {

// The last text of a setting is remembered. A gauge changes all the time, so its file is kept open.
enum class FileKind { kSetting, kGauge };

// Returns the file's text, which is empty if the file is missing.
std::istringstream read_system_file(const std::string& path, FileKind kind);

}  // namespace mmgp::os
