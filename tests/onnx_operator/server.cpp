// A server with no Python: server LIBRARY MODEL INPUT OUTPUT SIZE...
//
// It runs the model from several threads at once, in two sessions that share a global pool of three
// threads, and writes the output. The files hold bare float32 values. It prints what is in its process.
#include <dlfcn.h>
#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>

// How many threads the process has.
static auto census() { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); }

int main(int count, char** arguments) try {
  Ort::ThreadingOptions threads;
  threads.SetGlobalIntraOpNumThreads(3).SetGlobalSpinControl(0);
  Ort::Env env(threads, ORT_LOGGING_LEVEL_INFO);
  env.DisableTelemetryEvents();

  const auto open = [&] {
    Ort::SessionOptions options;
    options.DisablePerSessionThreads();
    options.RegisterCustomOpsLibrary(arguments[1]);
    return Ort::Session(env, arguments[2], options);
  };
  open();  // ONNX Runtime closes the library with the last session that has it.
  Ort::Session sessions[] = {open(), open()};

  std::vector<int64_t> shape;
  std::size_t elements = 1;
  for (int i = 5; i < count; ++i) elements *= shape.emplace_back(std::stoi(arguments[i]));
  std::vector<float> input(elements);
  std::ifstream(arguments[3]).read(reinterpret_cast<char*>(input.data()), elements * sizeof(float));

  const auto run = [&](Ort::Session* session) {
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const Ort::Value x = Ort::Value::CreateTensor(memory, input.data(), elements, shape.data(), shape.size());
    const char *in = "x0", *out = "y0";
    Ort::Value y(nullptr);
    session->Run({}, &in, &x, 1, &out, &y, 1);
    return std::string(y.GetTensorData<char>(), y.GetTensorTypeAndShapeInfo().GetElementCount() * sizeof(float));
  };
  const auto before = census();
  run(&sessions[0]);
  std::cout << "new threads: " << census() - before << "\n";
  std::cout << "Python: " << (dlsym(RTLD_DEFAULT, "Py_IsInitialized") ? "yes" : "no") << "\n";

  std::vector<std::future<std::string>> calls;
  for (int i = 0; i < 6; ++i) calls.push_back(std::async(std::launch::async, run, &sessions[i % 2]));
  std::ofstream output(arguments[4]);
  for (auto& call : calls) output << call.get();
} catch (const Ort::Exception& error) {
  std::cerr << "status " << error.GetOrtErrorCode() << ": " << error.what() << "\n";
  return 3;
}
