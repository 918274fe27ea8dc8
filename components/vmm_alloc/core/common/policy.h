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
  // From this size up, a block has its new pages to itself, as it has a segment under PyTorch's default allocator.
  static constexpr Bytes kSmallestLargeBlock = 10 * MiB;
  static constexpr Bytes kSpillPage = 8 * MiB;
  // A request of this many times the largest live block is outsized. A workspace that only holds a convolution's three
  // operands in another layout is smaller.
  static constexpr Bytes kOutsized = 4;

  // Requests from `large_request` up may get pages of `largest_page`.
  Bytes large_request = 256 * MiB;
  Bytes largest_page = 32 * MiB;

  // The driver charges by the page, and a partly used page is lost to other blocks. So pages grow with the job.
  Bytes page_size(Bytes request, Bytes peak, Bytes granule, bool has_room = false) const;
  // A job that empties the cache all the time pays for its pages again and again, and has little time to split them.
  Bytes page_size_for_refills(unsigned early_emptyings, Bytes granule) const;
  // Whether a job with this peak can afford pages and slack that only save time.
  static bool leaves_room(Bytes peak, Bytes capacity) { return peak <= capacity / 2; }
  // Pages that only save time are not taken from this last part of the VRAM.
  static Bytes room_for_others(Bytes capacity) { return std::max(capacity / 4, 512 * MiB); }
  // They go back when only this much is left.
  static Bytes least_room_for_others(Bytes capacity) { return std::max(capacity / 32, 256 * MiB); }
  // Each stream leaves some pages partly used, which a small limit cannot afford unless the pages are small too.
  static Bytes page_size_for_streams(Bytes limit, Bytes granule);
  // Under paging, blocks seldom go where they went before, so most large ones need a new view. Large pages make that
  // cheaper, and what they strand only makes a little more move.
  static Bytes page_size_for_paging(Bytes vram, Bytes granule);
  // How far new pages may go beyond the peak of bytes in use, to save a view.
  static Bytes slack(Bytes peak, bool has_room);
  // How far they may go beyond that for slabs, which take `in_slabs` so far.
  static Bytes slack_for_slabs(Bytes in_slabs, Bytes peak);
  // What a heap of this size takes at once when a medium block needs new pages, whatever the slack.
  static Bytes step_for_medium(Bytes held) { return held / 512; }
  // How far new pages may go beyond that peak for a block of a growing series (see growth_detector.h), which needs
  // holes for a few of its kind.
  static Bytes slack_for_growing(Bytes request, Bytes peak);
  // Beside a busy stream, a stream takes new pages where a view would do, if that leaves it no more than this unused.
  static Bytes spare_of_busy_stream(Bytes request) { return std::min(128 * MiB, 6 * request + kOrdinaryPage); }
  // The VRAM that a job that spills leaves free. Windows begins to move memory out, unasked, well before the card is
  // full.
  static Bytes headroom(Bytes vram, bool is_under_windows) {
    return is_under_windows ? std::min(640 * MiB, vram / 2) : std::min(256 * MiB, vram / 16);
  }
  // The bound on the cache of views. Each mapping takes a page's worth of addresses.
  static std::size_t mappings_kept(std::size_t pages, bool addresses_are_rationed = false);
};

}  // namespace mmgp
