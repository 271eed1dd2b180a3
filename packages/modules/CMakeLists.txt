cmake_minimum_required(VERSION 3.18)
project(qkit_modules LANGUAGES NONE)
option(QKIT_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Neither GCC nor Clang was found: qkit-modules will run its decoder in PyTorch on the CPU.")
  return()
endif()

# These let loops vectorise.
add_compile_options(-fno-math-errno -fno-trapping-math)
if(QKIT_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB SOURCES src/qkit_modules/_cpu/*.cpp src/qkit_modules/_runtime/*.cpp)

# One library per instruction set; `_runtime/native.py` picks at run time.
function(add_build name)
  add_library(${name} MODULE ${SOURCES})
  set_target_properties(${name} PROPERTIES
    PREFIX "libqkit_modules_" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(${name} PRIVATE ${ARGN})
  install(TARGETS ${name} DESTINATION qkit_modules/_cpu)
endfunction()

add_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_build(avx2 -mavx2 -mfma -mf16c)
  add_build(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512vl -mavx512bw -mprefer-vector-width=512)
endif()
