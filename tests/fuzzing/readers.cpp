// Gives each record of its input to the reader that its argument names, and answers 1 if the reader
// took it or 0 if it refused. Any other end is a fault. A record is its length in 4 bytes, and then its bytes.
#include <cstdio>
#include <cstring>
#include <sstream>

#include "selector/native/bundle.h"
#include "src/c/problems.h"
#include "src/onnxruntime/lowering.h"

namespace fuzzing {

// The strides of an operand, a byte for the operation, and its struct.
void read_problem(std::string_view record) {
  std::int64_t strides[5];
  std::memcpy(strides, record.data(), sizeof strides);
  const std::vector<char> fields(record.begin() + sizeof strides + 1, record.end());
  kp_problem* made;
  const auto make = [&](auto function, auto* type) { return function(reinterpret_cast<decltype(type)>(fields.data()), &made); };
#define KP_MAKE(op) make(kp_problem_##op, static_cast<const kp_##op*>(nullptr))
  const char op = record[sizeof strides];
  const kp_status status = op == 0 ? KP_MAKE(conv2d) : op == 1 ? KP_MAKE(conv3d) : op == 2 ? KP_MAKE(conv_transpose2d)
                         : op == 3 ? KP_MAKE(matmul) : op == 4 ? KP_MAKE(attention) : KP_MAKE(mobile_block);
  if (status == KP_INVALID_ARGUMENT || status == KP_INVALID_PROBLEM) throw std::invalid_argument(kp_last_error());
  if (status) throw std::runtime_error(kp_last_error());
  const std::unique_ptr<kp_problem> problem(made);
  kp::Features features;
  problem->problem->describe(features, 1024);
  for (const kp::c::Operand& operand : problem->operands.inputs)
    if (kp::c::guarded([&] { operand.input({strides, nullptr}), operand.input({strides, strides}); }) > KP_INVALID_ARGUMENT)
      throw std::runtime_error(kp_last_error());
}

// A whole file, or its contents alone, which no checksum guards.
void read_bundle(std::string_view record) {
  const kp::Bundle bundle(record.substr(0, 2) == kp::kBundleMagic.substr(0, 2) ? kp::bundle_contents(record) : record);
  for (std::size_t device = 0; device < bundle.devices().size(); ++device) bundle.facts(device, [](auto, auto) { return true; });
  for (std::size_t model = 0; model < bundle.model_devices().size(); ++model)
    if (const auto ranker = bundle.ranker(model, "conv2d"))
      for (const float value : {0.f, 3e38f}) {
        const std::vector<float> features(kp::feature_names("conv2d").size(), value);
        const kp::Row row(features.data(), features.size());
        ranker->scores(row), ranker->best_ms(row, 1e6, 1e3), ranker->covers(row), ranker->confidence(0.9, 0.5);
      }
}

// A line for each input, with its type and sizes, and after an empty line the program.
void read_program(std::string_view record) {
  const std::size_t gap = record.find("\n\n");
  const kp::onnx::Program program(record.substr(gap + 2));
  std::istringstream lines{std::string(record.substr(0, gap))};
  std::vector<kp::onnx::Input> inputs;
  std::vector<std::vector<std::int64_t>> values;
  for (std::string line; std::getline(lines, line);) {
    std::istringstream numbers(line);
    int type;
    numbers >> type;
    kp::onnx::Shape shape;
    for (kp::Index size; numbers >> size;) shape.push_back(size);
    const kp::Index count = type == kp::onnx::Input::float32 ? 0 : kp::onnx::count_elements(shape);
    inputs.push_back({kp::onnx::Input::Type(type), shape, values.emplace_back(count, 3).data(), !inputs.empty()});
  }
  if (program.inputs() != int(inputs.size())) throw std::invalid_argument("ONNX Runtime would give as many as the node has");
  kp::onnx::lower(program, inputs);
}

// Shows that the sanitizers are watching.
void read_past_the_end(std::string_view record) { std::putchar(record.data()[record.size()]); }

}  // namespace fuzzing

int main(int, char** arguments) {
  using namespace fuzzing;
  const std::map<std::string, void (*)(std::string_view)> readers = {
      {"problem", read_problem}, {"bundle", read_bundle}, {"program", read_program}, {"past the end", read_past_the_end}};
  const auto read = readers.at(arguments[1]);
  for (std::uint32_t size; std::fread(&size, sizeof size, 1, stdin); std::fflush(stdout)) {
    std::vector<char> record(size);
    if (size && !std::fread(record.data(), size, 1, stdin)) return 1;
    try {
      read({record.data(), size});
      std::putchar('1');
    } catch (const std::invalid_argument&) {
      std::putchar('0');
    }
  }
}
