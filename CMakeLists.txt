# For FetchContent and add_subdirectory: builds the C API with cargo, and gives the targets that the installed package does.
# They are exuvia::exuvia, which is shared, and exuvia::static. docs/c.md is the manual.

cmake_minimum_required(VERSION 3.14...3.31)
project(exuvia LANGUAGES NONE)

set(EXUVIA_CARGO_TARGET "" CACHE STRING "Rust's name of the target to build Exuvia for, or nothing for the host")
set(EXUVIA_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds Exuvia")
find_program(EXUVIA_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    message(FATAL_ERROR "CMake builds Exuvia only for Linux. For Windows, see docs/platforms.md.")
elseif(NOT EXUVIA_CARGO)
    message(FATAL_ERROR "Building Exuvia needs Rust's cargo. Install Rust, or set EXUVIA_CARGO.")
elseif(CMAKE_CROSSCOMPILING AND NOT EXUVIA_CARGO_TARGET)
    message(FATAL_ERROR "Set EXUVIA_CARGO_TARGET to Rust's name of the target, such as aarch64-unknown-linux-gnu.")
endif()

get_filename_component(tools "${EXUVIA_CARGO}" DIRECTORY)
set(environment --unset=DESTDIR --unset=CARGO_BUILD_TARGET "PATH=${tools}:$ENV{PATH}" "CARGO_TARGET_DIR=${EXUVIA_CARGO_TARGET_DIR}")
if(EXUVIA_CARGO_TARGET)
    list(APPEND environment "CARGO_BUILD_TARGET=${EXUVIA_CARGO_TARGET}")
    if(CMAKE_OBJCOPY)
        list(APPEND environment "OBJCOPY=${CMAKE_OBJCOPY}")
    endif()
    if(CMAKE_C_COMPILER)
        string(MAKE_C_IDENTIFIER "CARGO_TARGET_${EXUVIA_CARGO_TARGET}_LINKER" linker)
        string(TOUPPER "${linker}" linker)
        list(APPEND environment "${linker}=${CMAKE_C_COMPILER}")
    endif()
endif()

# It always runs, since only cargo knows what is out of date.
set(lib "${PROJECT_BINARY_DIR}/prefix/lib")
add_custom_target(exuvia_cargo
    COMMAND "${CMAKE_COMMAND}" -E env ${environment} "${PROJECT_SOURCE_DIR}/codecache/capi/install" "${PROJECT_BINARY_DIR}/prefix"
    BYPRODUCTS "${lib}/libexuvia.a" "${lib}/libexuvia.so.0"
    USES_TERMINAL VERBATIM)

add_library(exuvia::exuvia SHARED IMPORTED GLOBAL)
set_target_properties(exuvia::exuvia PROPERTIES IMPORTED_LOCATION "${lib}/libexuvia.so.0" IMPORTED_SONAME libexuvia.so.0)

add_library(exuvia::static STATIC IMPORTED GLOBAL)
set_target_properties(exuvia::static PROPERTIES
    IMPORTED_LOCATION "${lib}/libexuvia.a"
    INTERFACE_LINK_LIBRARIES "-Wl,--gc-sections;pthread;dl;rt;m")

foreach(target exuvia::exuvia exuvia::static)
    set_target_properties(${target} PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/codecache/capi/include")
    add_dependencies(${target} exuvia_cargo)
endforeach()
