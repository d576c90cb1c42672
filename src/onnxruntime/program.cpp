#include "src/onnxruntime/program.h"

#include <charconv>
#include <map>
#include <stdexcept>

namespace kp::onnx {
namespace {

using graph::require;
using Words = std::vector<std::string_view>;

// Operands are letters: t is a tensor, i an `input` line and s a size. Capitals may be left out, and
// + repeats the one before. An option that ends in ! must be given, and words that it may be follow a colon.
struct Signature {
  std::string_view names, operands, options = "";
  Line::Gives gives = Line::tensor;
};

#define KP_ACTIVATION "activation:relu|relu6|silu|gelu|gelu_tanh|hardswish|sigmoid|leaky_relu alpha"
#define KP_AUTO_PAD "auto_pad:NOTSET|VALID|SAME_UPPER|SAME_LOWER"

// Stored models hold these names, so none may ever be taken away or given another meaning.
constexpr Signature kSignatures[] = {
    {"input", ""},
    {"constant", "", "value! shape"},
    {"output", "t", "", Line::nothing},
    {"dim", "t", "axis!", Line::size},
    {"element", "i", "index!", Line::size},
    {"size_add size_subtract size_multiply size_minimum size_maximum size_divide size_modulo size_equal size_less", "ss", "", Line::size},
    {"size_where", "sss", "", Line::size},
    {"size_scale", "s", "by!", Line::size},
    {"conv", "tiI", "strides pads dilations group residual " KP_ACTIVATION " " KP_AUTO_PAD},
    {"conv_transpose", "tiI", "strides pads dilations group residual output_padding " KP_ACTIVATION},
    {"matmul", "ttI", "transpose_a transpose_b " KP_ACTIVATION},
    {"attention", "tttT", "scale causal"},
    {"add subtract multiply divide maximum minimum leaky_relu", "tt"},
    {"abs sqrt exp log sin cos erf tanh sigmoid silu gelu gelu_tanh hardswish nan_to_zero", "t"},
    {"where", "ttt"},
    {"reshape", "t", "shape! allowzero"},
    {"squeeze", "t", "axes"},
    {"unsqueeze", "t", "axes!"},
    {"expand", "t", "shape!"},
    {"transpose", "t", "perm"},
    {"slice", "t", "axis! start! end! step"},
    {"concat", "t+", "axis!"},
    {"pad", "t", "pads! value mode:constant|reflect|edge"},
    {"sum mean", "t", "axes keepdims"},
    {"softmax log_softmax", "t", "axis"},
    {"layer_norm", "tTT", "axis epsilon"},
    {"rms_norm", "tT", "axis epsilon"},
    {"group_norm", "tTT", "num_groups! epsilon"},
    {"max_pool", "t", "kernel_shape! strides pads dilations ceil_mode " KP_AUTO_PAD},
    {"average_pool", "t", "kernel_shape! strides pads dilations ceil_mode count_include_pad " KP_AUTO_PAD},
    {"resize", "t",
     "sizes scales mode:nearest|linear nearest_mode:round_prefer_floor|round_prefer_ceil|floor|ceil "
     "coordinate_transformation_mode:half_pixel|pytorch_half_pixel|align_corners|asymmetric"},
};

// Any other option is one integer.
constexpr std::string_view kRealOptions = "value by alpha scale epsilon scales";
constexpr std::string_view kListOptions = "shape strides pads dilations output_padding axes perm kernel_shape sizes scales";

Words split(std::string_view text, char separator) {
  Words words;
  for (std::size_t at = 0; !text.empty() && at <= text.size();) {
    const std::size_t end = std::min(text.find(separator, at), text.size());
    words.push_back(text.substr(at, end - at));
    at = end + 1;
  }
  return words;
}

bool has(const Words& words, std::string_view word) { return std::find(words.begin(), words.end(), word) != words.end(); }

// Short and printable, whatever the file holds.
std::string quoted(std::string_view word) {
  std::string text(word.substr(0, 40));
  std::replace_if(text.begin(), text.end(), [](char each) { return each < ' ' || each > '~'; }, '?');
  return "'" + text + "'";
}

struct OptionRule {
  std::string_view name;
  bool required, real, list;
  Words words;
};

struct Rules {
  const Signature* signature;
  std::vector<OptionRule> options;
};

OptionRule option_rule(std::string_view spelled) {
  const std::size_t colon = spelled.find(':');
  const std::string_view name = spelled.substr(0, spelled.find_first_of("!:"));
  return {name, spelled.back() == '!', has(split(kRealOptions, ' '), name), has(split(kListOptions, ' '), name),
          colon == spelled.npos ? Words{} : split(spelled.substr(colon + 1), '|')};
}

const std::map<std::string_view, Rules>& rules_by_name() {
  static const auto all = [] {
    std::map<std::string_view, Rules> made;
    for (const Signature& signature : kSignatures) {
      Rules rules{&signature, {}};
      for (const std::string_view option : split(signature.options, ' ')) rules.options.push_back(option_rule(option));
      for (const std::string_view name : split(signature.names, ' ')) made[name] = rules;
    }
    return made;
  }();
  return all;
}

template <class Number>
Number number_in(std::string_view word, const char* kind) {
  Number number;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (error != std::errc() || end != word.data() + word.size()) refuse(quoted(word) + " is not " + kind);
  return number;
}

// `kind` is a letter of a signature.
Operand read_operand(std::string_view word, char kind, std::vector<Line>& earlier) {
  const bool is_size = kind == 's', is_line = word.substr(0, 1) == "%";
  if (is_size && !is_line) return {number_in<Index>(word, "a 64-bit integer"), false};
  const Index number = is_line ? number_in<Index>(word.substr(1), "a line's number") : -1;
  if (std::size_t(number) >= earlier.size()) refuse(quoted(word) + " is not an earlier line");
  Line& line = earlier[number];
  if (line.gives != (is_size ? Line::size : Line::tensor)) refuse(quoted(word) + (is_size ? " is not a size" : " is not a tensor"));
  if ((kind == 'i' || kind == 'I') && line.input < 0) refuse(quoted(word) + " is not an input");
  ++line.readers;
  return {number, true};
}

Option read_option(const OptionRule& rule, std::string_view value, std::vector<Line>& earlier) {
  Option option{rule.name};
  if (!rule.words.empty()) {
    const auto found = std::find(rule.words.begin(), rule.words.end(), value);
    if (found == rule.words.end()) refuse(std::string(rule.name) + " cannot be " + quoted(value));
    option.word = *found;
    return option;
  }
  for (const std::string_view word : rule.list ? split(value, ',') : Words{value}) {
    if (rule.real) option.reals.push_back(float(number_in<double>(word, "a real number")));
    else option.integers.push_back(read_operand(word, rule.name == "residual" ? 't' : 's', earlier));
  }
  return option;
}

Line read_line(std::string_view text, std::vector<Line>& earlier) {
  const Words words = split(text, ' ');
  require(!words.empty(), "it is empty");
  const auto found = rules_by_name().find(words[0]);
  if (found == rules_by_name().end()) refuse("this version of kernelpick has no operation named " + quoted(words[0]));
  const auto& [signature, options] = found->second;
  Line line{found->first, {}, {}, signature->gives};
  const auto wrong = [&](const std::string& rule) { refuse(std::string(line.name) + rule); };
  std::string_view wanted = signature->operands;
  for (auto word = words.begin() + 1; word != words.end(); ++word) {
    const std::size_t equals = word->find('=');
    if (equals == word->npos) {
      if (wanted.empty()) wrong(" has too many operands");
      line.operands.push_back(read_operand(*word, wanted == "+" ? 't' : wanted[0], earlier));
      if (wanted != "+") wanted.remove_prefix(1);
      continue;
    }
    const std::string_view name = word->substr(0, equals);
    const auto rule = std::find_if(options.begin(), options.end(), [&](const OptionRule& each) { return each.name == name; });
    if (rule == options.end()) wrong(" has no option " + quoted(name));
    if (line.option(name)) wrong(" has " + quoted(name) + " twice");
    line.options.push_back(read_option(*rule, word->substr(equals + 1), earlier));
  }
  if (wanted.find_first_of("tis") != wanted.npos) wrong(" has too few operands");
  for (const OptionRule& rule : options)
    if (rule.required && !line.option(rule.name)) wrong(" needs the option " + quoted(rule.name));
  return line;
}

}  // namespace

void refuse(const std::string& rule) { throw std::invalid_argument(rule); }

const Option* Line::option(std::string_view wanted) const {
  for (const Option& each : options)
    if (each.name == wanted) return &each;
  return nullptr;
}

Program::Program(std::string_view text) {
  require(text.size() <= kMostBytes, "a program may have at most 16 MiB");
  while (!text.empty()) {
    const std::size_t end = std::min(text.find('\n'), text.size());
    try {
      add(text.substr(0, end));
    } catch (const std::invalid_argument& error) {
      refuse("line " + std::to_string(lines_.size()) + " of its program: " + error.what());
    }
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  require(outputs_ > 0, "its program has no output");
}

void Program::add(std::string_view text) {
  Line line = read_line(text, lines_);
  if (line.name == "input") line.input = inputs(), holds_sizes_.push_back(false);
  if (line.name == "output") ++outputs_;
  if (line.name == "dim") --lines_[line.operands[0].number].readers;
  if (line.name == "element") holds_sizes_[lines_[line.operands[0].number].input] = true;
  lines_.push_back(std::move(line));
}

}  // namespace kp::onnx
