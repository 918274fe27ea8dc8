#include "components/vmm_alloc/ledger/python_stack.h"

#include <algorithm>
#include <cstring>

namespace mmgp::python {
namespace {

constexpr std::int64_t kTypeInObject = 8;
constexpr std::int64_t kLengthInText = 16;
constexpr std::uint8_t kCompactAscii = 0x60;
constexpr std::int64_t kNameInType = 24;
// From Python 3.14, a reference has two tag bits. With both set, the word is an integer.
constexpr std::uintptr_t kTagBits = 3;
constexpr std::intptr_t kCharactersInAWord = 8;
constexpr std::intptr_t kCharactersCompared = 2 * kCharactersInAWord;
constexpr std::intptr_t kLongestText = 1024;

template <class Value>
Value field(Object object, std::int64_t offset) {
  Value value;
  std::memcpy(static_cast<void*>(&value), object + offset, sizeof value);
  return value;
}

Object reference(Object object, std::int64_t offset) {
  const auto word = field<std::uintptr_t>(object, offset);
  return (word & kTagBits) == kTagBits ? nullptr : reinterpret_cast<Object>(word & ~kTagBits);
}

void append_utf8(std::string& text, std::uint32_t character) {
  const int more = character < 0x80 ? 0 : character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  const std::uint32_t lead = more == 0 ? 0 : 0xFF80U >> more;
  text += static_cast<char>((lead | character >> 6 * more) & 0xFF);
  for (int left = more - 1; left >= 0; --left) text += static_cast<char>(0x80 | (character >> 6 * left & 0x3F));
}

}  // namespace

Object type_of(Object object) { return field<Object>(object, kTypeInObject); }

const char* name_of_type(Object type) { return field<const char*>(type, kNameInType); }

Walk::Walk(const Layout& layout) : layout_(layout) {
  if (const Object thread = layout.this_thread()) frame_ = field<Object>(thread, layout.thread_frame);
  if (frame_ && layout.inner_frame >= 0) frame_ = field<Object>(frame_, layout.inner_frame);
}

bool Walk::next(Frame* frame) {
  while (frame_) {
    const Object current = frame_;
    frame_ = field<Object>(current, layout_.previous);
    const Object code = reference(current, layout_.code);
    // The interpreter's own frames, where C calls Python, have no code object and are skipped.
    if (!code || type_of(code) != layout_.code_type) continue;
    const int offset =
        layout_.first_instruction < 0
            ? 2 * field<int>(current, layout_.instruction)
            : static_cast<int>(field<Object>(current, layout_.instruction) - (code + layout_.first_instruction));
    const bool may_be_method = layout_.module_type && field<int>(code, layout_.argument_count) > 0;
    const Object self = may_be_method ? reference(current, layout_.first_local) : nullptr;
    if (self != last_self_) last_is_module_ = self && layout_.is_subtype(type_of(self), layout_.module_type);
    last_self_ = self;
    *frame = {code, offset, last_is_module_ ? self : nullptr};
    return true;
  }
  return false;
}

// The products do not depend on one another, so the processor makes them all at once.
std::uint64_t Walk::fingerprint(const Frame& frame) const {
  const auto file = field<Object>(frame.code, layout_.file);
  const std::uint64_t position = std::uint64_t{field<std::uint32_t>(frame.code, layout_.first_line)} << 32 |
                                 static_cast<std::uint32_t>(frame.offset);
  const std::uint64_t hash = mix(1, number(frame.code)) + 3 * mix(2, position) + 5 * mix(3, number(file)) +
                             7 * mix(4, number(field<Object>(frame.code, layout_.name)));
  return field<int>(frame.code, layout_.argument_count) > 0 ? hash : hash + hash_of_ending(file);
}

std::uint64_t Walk::hash_of_ending(Object text) const {
  const bool is_plain = type_of(text) == layout_.text_type &&
                        (field<std::uint8_t>(text, layout_.text_state) & kCompactAscii) == kCompactAscii;
  const std::intptr_t length = is_plain ? field<std::intptr_t>(text, kLengthInText) : layout_.length_of(text);
  const std::intptr_t first = std::max<std::intptr_t>(length - kCharactersCompared, 0);
  std::uint64_t hash = 0;
  if (is_plain && length >= kCharactersInAWord) {
    const auto word_at = [&](std::intptr_t at) { return field<std::uint64_t>(text, layout_.ascii_text + at); };
    return mix(mix(0, word_at(first)), word_at(length - kCharactersInAWord));
  }
  for (std::intptr_t at = first; at < length; ++at) hash = mix(hash, layout_.character_at(text, at));
  return hash;
}

std::string Walk::file_of(const Frame& frame) const { return text_of(field<Object>(frame.code, layout_.file)); }

std::string Walk::name_of(const Frame& frame) const { return text_of(field<Object>(frame.code, layout_.name)); }

std::string Walk::text_of(Object text) const {
  std::string copy;
  const std::intptr_t length = std::min(layout_.length_of(text), kLongestText);
  for (std::intptr_t index = 0; index < length; ++index)
    append_utf8(copy, std::max(layout_.character_at(text, index), 1U));
  return copy;
}

}  // namespace mmgp::python
