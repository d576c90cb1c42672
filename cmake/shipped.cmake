# kernelpick_shipped: `Selector::open` and the shipped models, for the libraries that have no Python.
# Link it beside kernelpick_core.
file(GLOB shipped_models CONFIGURE_DEPENDS ${root}/models/*.model.json.gz)
set(packed_models ${generated}/shipped_models.bin)
add_custom_command(OUTPUT ${packed_models} DEPENDS ${root}/scripts/pack_models.py ${shipped_models}
                   COMMAND ${Python_EXECUTABLE} -I ${root}/scripts/pack_models.py ${packed_models} ${shipped_models}
                   VERBATIM)

set(embedding ${root}/selector/native/shipped/open.cpp)
add_library(kernelpick_shipped STATIC EXCLUDE_FROM_ALL ${embedding} ${packed_models})
set_source_files_properties(${embedding} PROPERTIES OBJECT_DEPENDS ${packed_models})
target_include_directories(kernelpick_shipped PRIVATE ${root})
target_compile_definitions(kernelpick_shipped PRIVATE KP_SHIPPED_MODELS="${packed_models}")
target_compile_options(kernelpick_shipped PRIVATE -Wall -Wextra)
