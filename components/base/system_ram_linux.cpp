#include <unistd.h>

#include <map>
#include <optional>
#include <sstream>

#include "components/base/system_files.h"
#include "components/base/system_ram.h"

namespace mmgp::os {
namespace {

// Where a version of cgroups keeps its figures.
struct Layout {
  const char* mount;
  std::vector<const char*> limits;
  const char* usage;
  const char* prefix;  // This starts the keys in memory.stat that count the group's children too.
};

// Parses a file with lines such as "MemTotal: 5 kB" or "file 4096".
std::map<std::string, Bytes> read_table(const std::string& path) {
  std::map<std::string, Bytes> table;
  std::istringstream file = read_system_file(path, FileKind::kGauge);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string key;
    Bytes value = 0;
    if (words >> key >> value) table[key] = value;
  }
  return table;
}

// Returns nullopt if the file holds no number, as when a cgroup's limit is "max".
std::optional<Bytes> read_number(const std::string& path, FileKind kind) {
  Bytes number = 0;
  return read_system_file(path, kind) >> number ? std::optional(number) : std::nullopt;
}

void add_group(std::vector<RamLevel>& levels, const std::string& folder, const Layout& layout) {
  Bytes limit = levels.front().total;
  for (const char* name : layout.limits)
    limit = std::min(limit, read_number(folder + name, FileKind::kSetting).value_or(limit));
  if (limit == levels.front().total) return;
  // The kernel drops a group's cached files before it kills anything.
  auto stat = read_table(folder + "/memory.stat");
  const std::string prefix = layout.prefix;
  const Bytes files = stat[prefix + "active_file"] + stat[prefix + "inactive_file"];
  const Bytes usage = read_number(folder + layout.usage, FileKind::kGauge).value_or(0);
  levels.push_back({limit, excess(limit, excess(usage, files))});
}

}  // namespace

std::vector<RamLevel> ram_levels(const std::string& root) {
  auto machine = read_table(root + "/proc/meminfo");
  if (machine["MemTotal:"] == 0) return {};
  const Bytes available = machine.count("MemAvailable:") ? machine["MemAvailable:"] : machine["MemFree:"];
  std::vector<RamLevel> levels{{machine["MemTotal:"] * KiB, available * KiB}};

  const Layout unified{"/sys/fs/cgroup", {"/memory.max", "/memory.high"}, "/memory.current", ""};
  const Layout legacy{"/sys/fs/cgroup/memory", {"/memory.limit_in_bytes"}, "/memory.usage_in_bytes", "total_"};
  std::istringstream groups = read_system_file(root + "/proc/self/cgroup", FileKind::kSetting);
  for (std::string line; std::getline(groups, line);) {  // number:controllers:path
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = "," + line.substr(first + 1, second - first - 1) + ",";
    if (controllers != ",," && controllers.find(",memory,") == std::string::npos) continue;
    const Layout& layout = controllers == ",," ? unified : legacy;
    const std::string mount = root + layout.mount;
    // A container may see its own group at the mount itself, whatever the path says.
    for (std::string path = line.substr(second + 1); path.size() > 1 && path[0] == '/'; path.resize(path.rfind('/'))) {
      add_group(levels, mount + path, layout);
    }
    add_group(levels, mount, layout);
  }
  return levels;
}

Bytes page_size() { return static_cast<Bytes>(sysconf(_SC_PAGESIZE)); }

}  // namespace mmgp::os
