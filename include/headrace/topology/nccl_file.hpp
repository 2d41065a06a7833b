#pragma once

#include <algorithm>
#include <cctype>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/core/error.hpp"
#include "headrace/core/text.hpp"
#include "headrace/topology/place.hpp"

namespace headrace::detail {

/// Reads the text of an NCCL topology file, which clouds publish for machines that hide their PCI switches.
/// It takes only the nesting of `cpu` and `pci` elements, and the names of `net` elements.
class NcclTopology {
 public:
  NcclTopology() = default;

  /// Throws `Errc::bad_option`, with a reason that completes "the file ...".
  explicit NcclTopology(std::string_view text) {
    for (std::size_t start = text.find('<'); start != std::string_view::npos; start = text.find('<')) {
      text.remove_prefix(start + 1);
      const bool comment = text.starts_with("!--");
      const std::size_t end = text.find(comment ? "-->" : ">");
      if (end == std::string_view::npos) refuse("ends inside a tag");
      if (!comment) on_tag(text.substr(0, end));
      text.remove_prefix(end);
    }
    if (!open_.empty()) refuse("does not close the <pci> element of " + open_.back());
    if (places_.empty()) refuse("has no <pci> element, so it is no NCCL topology file");
  }

  /// Takes a PCI address or the name of a NIC.
  [[nodiscard]] std::optional<PciPlace> find(const std::string& key) const {
    const auto found = places_.find(key);
    return found != places_.end() ? std::optional{found->second} : std::nullopt;
  }

 private:
  static constexpr std::size_t max_depth = 16;
  static constexpr std::string_view blanks = " \t\r\n";

  [[noreturn]] static void refuse(const std::string& why) { throw Error{Errc::bad_option, why}; }

  /// It is empty if the tag has none of that name.
  static std::string attribute(std::string_view tag, std::string_view name) {
    constexpr std::string_view quotes = "\"'";
    for (std::size_t open = tag.find_first_of(quotes); open != std::string_view::npos;
         open = tag.find_first_of(quotes)) {
      const std::size_t close = tag.find(tag[open], open + 1);
      if (close == std::string_view::npos) refuse("has an attribute with no closing quote");
      const std::string_view before = trim(tag.substr(0, std::min(open, tag.find('='))));
      if (before.substr(before.find_last_of(blanks) + 1) == name)
        return std::string{tag.substr(open + 1, close - open - 1)};
      tag.remove_prefix(close + 1);
    }
    return {};
  }

  void on_tag(std::string_view tag) {
    const std::string_view name = tag.substr(0, tag.find_first_of(blanks));
    if (name == "cpu") on_cpu(tag);
    if (name == "pci") open_pci(tag);
    if (name == "net" && !open_.empty()) places_[attribute(tag, "name")] = places_[open_.back()];
    if (name == "/pci" || (name == "pci" && tag.ends_with('/'))) close_pci();
  }

  void on_cpu(std::string_view tag) {
    const auto number = parse_number<int>(attribute(tag, "numaid"));
    if (!number) refuse("has a <cpu> element with no numaid");
    numa_node_ = *number >= 0 ? number : std::nullopt;
  }

  void open_pci(std::string_view tag) {
    std::string address = attribute(tag, "busid");
    for (char& digit : address) digit = static_cast<char>(std::tolower(static_cast<unsigned char>(digit)));
    if (!is_pci_address(address)) refuse("has the busid " + in_quotes(address) + ", which is no PCI address");
    if (open_.size() == max_depth) refuse("nests <pci> elements too deeply");
    // The format has no host bridges, so each tree is given one of its own.
    places_[address] = {address, numa_node_, open_.empty() ? address : open_.front(), open_};
    open_.push_back(std::move(address));
  }

  void close_pci() {
    if (open_.empty()) refuse("closes a <pci> element that is not open");
    open_.pop_back();
  }

  std::map<std::string, PciPlace> places_;
  // These two hold the elements around the tag that is being read.
  std::optional<int> numa_node_;
  std::vector<std::string> open_;
};

}  // namespace headrace::detail
