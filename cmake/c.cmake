# libkernelpick.so and its header, with a CMake package and a pkg-config file that work wherever they are moved.
include(CMakePackageConfigHelpers)
find_package(Threads REQUIRED)

file(GLOB c_sources CONFIGURE_DEPENDS ${root}/src/c/*.cpp)
set(c_exports ${root}/src/c/exports.map)

# The interface only grows, so the SONAME has no number, and a wheel needs no link to it.
add_library(kernelpick SHARED ${c_sources})
add_library(kernelpick::kernelpick ALIAS kernelpick)
target_link_libraries(kernelpick PRIVATE kernelpick_core kernelpick_shipped Threads::Threads)
target_include_directories(kernelpick INTERFACE $<BUILD_INTERFACE:${root}/src/c>)
target_compile_options(kernelpick PRIVATE -Wall -Wextra)
target_compile_definitions(kernelpick PRIVATE KP_VERSION="${PROJECT_VERSION}")
# It stays loaded after dlclose, because its threads never end.
target_link_options(kernelpick PRIVATE LINKER:--version-script=${c_exports} LINKER:--no-undefined LINKER:-z,nodelete)
set_target_properties(kernelpick PROPERTIES LINK_DEPENDS ${c_exports})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kernelpick)
install(TARGETS kernelpick EXPORT kernelpick INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${root}/src/c/kernelpick.h TYPE INCLUDE)
install(EXPORT kernelpick NAMESPACE kernelpick:: FILE kernelpickConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(kernelpickConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kernelpickConfigVersion.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
if(SKBUILD)
  set(pc_rpath " -Wl,-rpath,\${libdir}")  # The loader never looks in site-packages.
endif()
configure_file(${root}/src/c/kernelpick.pc.in kernelpick.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kernelpick.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
