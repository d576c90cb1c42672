# The module kernelpick._native.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB bindings CONFIGURE_DEPENDS ${root}/src/bindings/*.cpp)
nanobind_add_module(_native NB_STATIC NOMINSIZE ${bindings} ${cpu}/openmp_pool.cpp)
target_link_libraries(_native PRIVATE kernelpick_core OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION kernelpick)
