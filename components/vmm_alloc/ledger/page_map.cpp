#include "components/vmm_alloc/ledger/page_map.h"

#include <array>

namespace mmgp {
namespace {

constexpr std::array kLetters{'v', 'g', 's', 'r'};

char fullness(Bytes used, Bytes size) { return used == 0 ? '0' : static_cast<char>('1' + 8 * used / size); }

}  // namespace

PageMap map_pages(const std::vector<PageUse>& pages, std::size_t most_cells) {
  Bytes total = 0;
  for (const PageUse& page : pages) total += page.size;
  PageMap map{2 * MiB, {}};
  while (total / map.cell_size > std::max<std::size_t>(most_cells, 1)) map.cell_size *= 2;
  for (std::size_t kind = 0; kind < kLetters.size(); ++kind) {
    Bytes size = 0;
    Bytes used = 0;
    const auto end_cell = [&] {
      map.cells += {kLetters[kind], fullness(used, size)};
      size = used = 0;
    };
    for (PageUse page : pages) {
      while (static_cast<std::size_t>(page.kind) == kind && page.size > 0) {
        const Bytes part = std::min(page.size, map.cell_size - size);
        const Bytes part_used = std::min(part, page.used);
        size += part;
        used += part_used;
        page.size -= part;
        page.used -= part_used;
        if (size == map.cell_size) end_cell();
      }
    }
    if (size > 0) end_cell();
  }
  return map;
}

}  // namespace mmgp
