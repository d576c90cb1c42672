# libkernelpick_onnxruntime.so: the custom operator, which any ONNX Runtime from 1.17 on can load.
find_package(Threads REQUIRED)
file(GLOB operator_sources CONFIGURE_DEPENDS ${root}/src/onnxruntime/*.cpp)
set(operator_exports ${root}/src/onnxruntime/exports.map)

add_library(kernelpick_onnxruntime MODULE ${operator_sources})
target_link_libraries(kernelpick_onnxruntime PRIVATE kernelpick_core kernelpick_shipped Threads::Threads)
# These files only plan. Together and at -O2, they compile in a fraction of the time.
target_compile_options(kernelpick_onnxruntime PRIVATE -Wall -Wextra $<$<CONFIG:Release>:-O2>)
set_target_properties(kernelpick_onnxruntime PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10 LINK_DEPENDS ${operator_exports})
# It stays loaded after dlclose: ONNX Runtime's threads keep scratch of ours, and other sessions our domain.
target_link_options(kernelpick_onnxruntime PRIVATE LINKER:--version-script=${operator_exports} LINKER:--no-undefined LINKER:-z,nodelete)
install(TARGETS kernelpick_onnxruntime LIBRARY DESTINATION ${KP_PLUGIN_DIR})
