// The allocator's trade-offs between memory and driver time. docs/how-it-works.md gives the reasons for the numbers.
#pragma once

#include <cstddef>

#include "components/base/units.h"

namespace mmgp {

// What goes to RAM: nothing, each block that does not fit, only what does not, or also what lifetime_predictor.h
// chooses.
enum class Spill { kOff, kWhole, kShortfall, kAhead };

struct Policy {
  static constexpr Bytes kOrdinaryPage = 16 * MiB;
  static constexpr Bytes kSpillPage = 8 * MiB;
  // Beside a busy stream, a stream takes new pages where a view would do, if that leaves it no more than this unused.
  static constexpr Bytes kSpareOfBusyStream = 128 * MiB;
  // A request of this many times the largest live block is outsized. A workspace that only holds a convolution's three
  // operands in another layout is smaller.
  static constexpr Bytes kOutsized = 4;

  // Requests from `large_request` up may get pages of `largest_page`.
  Bytes large_request = 256 * MiB;
  Bytes largest_page = 32 * MiB;

  // The driver charges by the page, and a partly used page is lost to other blocks. So pages grow with the job.
  Bytes page_size(Bytes request, Bytes peak, Bytes granule) const;
  // Each stream leaves some pages partly used, which a small limit cannot afford unless the pages are small too.
  static Bytes page_size_for_streams(Bytes limit, Bytes granule);
  // Under paging, blocks seldom go where they went before, so most large ones need a new view. Large pages make that
  // cheaper, and what they strand only makes a little more move.
  static Bytes page_size_for_paging(Bytes vram, Bytes granule);
  // How far new pages may go beyond the peak of bytes in use, to save a view.
  static Bytes slack(Bytes peak);
  // How far new pages may go beyond that peak for a block of a growing series (see growth_detector.h), which needs
  // holes for a few of its kind.
  static Bytes slack_for_growing(Bytes request, Bytes peak);
  // The VRAM that a job that spills leaves free. Windows begins to move memory out, unasked, well before the card is
  // full.
  static Bytes headroom(Bytes vram, bool is_under_windows) {
    return is_under_windows ? std::min(640 * MiB, vram / 2) : std::min(256 * MiB, vram / 16);
  }
  // The bound on the cache of views. Each mapping takes a page's worth of addresses.
  static std::size_t mappings_kept(std::size_t pages, bool addresses_are_rationed = false);
};

}  // namespace mmgp
