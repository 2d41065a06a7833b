// Numbers and words as people type them on a command line.
#pragma once

#include <charconv>
#include <cstddef>
#include <limits>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

namespace bench {

inline std::string lower_case(std::string_view text) {
  std::string lower{text};
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

inline std::string_view without_blanks(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return text.substr(text.size());
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

using Units = std::map<std::string, double>;

/// A number times the worth of the unit after it. NaN, which is in no range, for any other text.
inline double quantity_of(std::string_view typed, const Units& units) {
  const std::string_view text = without_blanks(typed);
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = units.find(lower_case(without_blanks({rest, text.data() + text.size()})));
  if (error != std::errc{} || unit == units.end()) return std::numeric_limits<double>::quiet_NaN();
  return number * unit->second;
}

inline Units time_units() {
  return {{"us", 1e-6}, {"\xC2\xB5s", 1e-6}, {"ms", 1e-3}, {"s", 1},
          {"sec", 1},   {"m", 60},           {"min", 60},  {"h", 3600}};
}

/// A bare number is in seconds. Throws for any other text.
inline double seconds_of(std::string_view text) {
  Units units = time_units();
  units[""] = 1;
  const double seconds = quantity_of(text, units);
  if (seconds >= 0) return seconds;
  throw std::invalid_argument('"' + std::string{text} + "\" is not a time such as 2, 0.5s, 100ms or 1min");
}

/// Throws unless all of the text is a decimal number that fits.
template <class Number = std::size_t>
Number whole_number_of(std::string_view typed) {
  const std::string_view text = without_blanks(typed);
  Number number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc{} && rest == text.data() + text.size()) return number;
  throw std::invalid_argument('"' + std::string{typed} + "\" is not a whole number");
}

}  // namespace bench
