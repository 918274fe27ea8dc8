// Reads the calling thread's Python frames without the GIL.
//
// Taking the GIL in an allocator can deadlock, and waits for every busy thread. It is not needed: while a thread is in
// native code its own frames cannot change, and they keep their code and their first arguments alive.
#pragma once

#include <cstdint>
#include <string>

namespace mmgp::python {

using Object = const char*;

// Where one release of CPython keeps things, as offsets in bytes. The package checks them before it hands them over.
struct Layout {
  Object (*this_thread)();
  int (*is_subtype)(Object type, Object base);
  int (*line_at)(Object code, int offset);
  std::intptr_t (*length_of)(Object text);
  std::uint32_t (*character_at)(Object text, std::intptr_t index);
  Object code_type;
  Object module_type;         // This is torch.nn.Module, or null.
  Object text_type;           // This is `str`.
  std::int64_t thread_frame;  // This is the offset of the frame pointer in the thread's state.
  // This is the offset of the frame in what `thread_frame` points to, or negative if that is the frame itself.
  std::int64_t inner_frame;
  std::int64_t previous, code, first_local, instruction;  // These are offsets in a frame.
  // This is an offset in a code object, or negative if a frame counts instructions instead of pointing to one.
  std::int64_t first_instruction;
  std::int64_t argument_count, first_line, file, name;  // These are offsets in a code object.
  std::int64_t text_state, ascii_text;  // These are offsets in a `str`: of its flags, and of compact ASCII characters.
};

struct Frame {
  Object code;
  int offset;     // This is the byte offset of the frame's current instruction.
  Object module;  // This is the frame's first argument if that is a torch.nn.Module, or else null.
};

// Walks the calling thread's Python frames, from the innermost outwards.
class Walk {
 public:
  explicit Walk(const Layout& layout);

  bool next(Frame* frame);
  // Hashes a frame's position. The hash tells apart code objects that have had the same address, as a notebook's cells
  // do.
  std::uint64_t fingerprint(const Frame& frame) const;

  std::string file_of(const Frame& frame) const;
  std::string name_of(const Frame& frame) const;
  int line_of(const Frame& frame) const { return layout_.line_at(frame.code, frame.offset); }

 private:
  std::uint64_t hash_of_ending(Object text) const;
  std::string text_of(Object text) const;

  const Layout& layout_;
  Object frame_ = nullptr;
  Object last_self_ = nullptr;  // A module's call takes three frames in a row.
  bool last_is_module_ = false;
};

Object type_of(Object object);
const char* name_of_type(Object type);

constexpr std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15U;
  return hash ^ (hash >> 29);
}

inline std::uint64_t number(Object object) { return reinterpret_cast<std::uintptr_t>(object); }

}  // namespace mmgp::python
