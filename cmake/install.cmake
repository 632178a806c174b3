# The package that find_package(tileweft) opens. Nothing that the library depends on shows through it.

include(CMakePackageConfigHelpers)

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/tileweft")
install(TARGETS tileweft tileweft_device tileweft_kernels EXPORT tileweft)
if(SKBUILD)
  install(TARGETS tileweft_command DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  install(TARGETS tileweft_command)
endif()
install(DIRECTORY include/tileweft TYPE INCLUDE PATTERN custom_gemm.hpp EXCLUDE)
install(CODE "
  include(\"${PROJECT_SOURCE_DIR}/cmake/kernel_headers.cmake\")
  tileweft_copy_kernel_headers(\"${PROJECT_SOURCE_DIR}\" \"${PROJECT_BINARY_DIR}/kernel_headers\")")
install(DIRECTORY "${PROJECT_BINARY_DIR}/kernel_headers/tileweft" TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT tileweft NAMESPACE tileweft:: FILE tileweft-config.cmake DESTINATION "${package_directory}")
write_basic_package_version_file(tileweft-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/tileweft-config-version.cmake" DESTINATION "${package_directory}")
