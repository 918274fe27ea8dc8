// A device's pages, shrunk to a picture of a bounded size.
#pragma once

#include <string>
#include <vector>

#include "components/vmm_alloc/core/pool/observer.h"

namespace mmgp {

struct PageMap {
  Bytes cell_size = 0;
  // Two characters for each cell: its kind, and how full it is, from 0 (free) to 9 (full). The kinds are in the order
  // of PageUse::Kind: `v`, `g`, `s` and `r`. Each of them may add one cell to the most that were asked for.
  std::string cells;
};

PageMap map_pages(const std::vector<PageUse>& pages, std::size_t most_cells);

}  // namespace mmgp
