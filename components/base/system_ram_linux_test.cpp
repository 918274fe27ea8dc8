#include <doctest/doctest.h>
#include <sys/resource.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

#include "components/base/system_ram.h"

namespace mmgp::os {
namespace {

using Files = std::map<std::string, std::string>;
using Levels = std::vector<std::pair<Bytes, Bytes>>;

Levels mebibytes_of(Files files) {
  files.emplace("proc/meminfo", "MemTotal:  65536 kB\nMemFree: 1024 kB\nMemAvailable:   32768 kB\n");
  std::string root = std::filesystem::temp_directory_path() / "ram-XXXXXX";
  REQUIRE(mkdtemp(root.data()));
  for (const auto& [name, text] : files) {
    const std::filesystem::path path = std::filesystem::path(root) / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  Levels levels;
  for (const RamLevel level : ram_levels(root)) levels.emplace_back(level.total / MiB, level.available / MiB);
  std::filesystem::remove_all(root);
  return levels;
}

std::string bytes(Bytes mebibytes) { return std::to_string(mebibytes * MiB) + "\n"; }

TEST_CASE("every limit above the process counts, and cached files are available") {
  CHECK(mebibytes_of({{"proc/self/cgroup", "0::/a/b/c\n"},
                      {"sys/fs/cgroup/a/b/c/memory.max", "max\n"},
                      {"sys/fs/cgroup/a/b/memory.max", bytes(20)},
                      {"sys/fs/cgroup/a/b/memory.high", bytes(16)},
                      {"sys/fs/cgroup/a/b/memory.current", bytes(10)},
                      {"sys/fs/cgroup/a/b/memory.stat", "shmem " + bytes(5) + "inactive_file " + bytes(3)},
                      {"sys/fs/cgroup/a/memory.max", bytes(30)},
                      {"sys/fs/cgroup/a/memory.current", bytes(31)}}) == Levels{{64, 32}, {16, 9}, {30, 0}});
}

TEST_CASE("a container under the first version of cgroups finds its limit at the mount") {
  Files files{{"proc/self/cgroup", "5:cpu,cpuacct:/x\n4:memory:/docker/1:2\n"},
              {"sys/fs/cgroup/memory/memory.limit_in_bytes", bytes(8)},
              {"sys/fs/cgroup/memory/memory.usage_in_bytes", bytes(6)},
              {"sys/fs/cgroup/memory/memory.stat", "active_file 0\ntotal_active_file " + bytes(1)}};
  CHECK(mebibytes_of(files) == Levels{{64, 32}, {8, 3}});
  files["sys/fs/cgroup/memory/memory.limit_in_bytes"] = "9223372036854771712\n";
  CHECK(mebibytes_of(files) == Levels{{64, 32}});
}

TEST_CASE("files that are missing or garbled are no limit, and without the machine's figure there is none") {
  CHECK(mebibytes_of({{"proc/self/cgroup", "\n:\n0::\n0::x\n0::/\n"}, {"sys/fs/cgroup/memory.max", ""}}) ==
        Levels{{64, 32}});
  CHECK(mebibytes_of({{"proc/meminfo", "MemTotal: lots\n"}}).empty());
}

TEST_CASE("the figures stay current when the process has no descriptor left") {
  std::string root = std::filesystem::temp_directory_path() / "ram-XXXXXX";
  REQUIRE(mkdtemp(root.data()));
  std::filesystem::create_directories(root + "/proc");
  std::ofstream(root + "/proc/meminfo") << "MemTotal: 4096 kB\nMemAvailable: 2048 kB\n";
  REQUIRE(ram_levels(root).at(0).available == 2 * MiB);
  std::ofstream(root + "/proc/meminfo") << "MemTotal: 4096 kB\nMemAvailable: 1024 kB\n";
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit none{0, before.rlim_max};
  setrlimit(RLIMIT_NOFILE, &none);
  const std::vector<RamLevel> levels = ram_levels(root);
  setrlimit(RLIMIT_NOFILE, &before);
  std::filesystem::remove_all(root);
  CHECK(levels.at(0).available == MiB);
}

}  // namespace
}  // namespace mmgp::os
