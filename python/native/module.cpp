#include <filesystem>

#include "python/native/bindings.hpp"
#include "python/native/text.hpp"
#include "tileweft/error.hpp"

namespace tileweft::python {
namespace {

PyObject* exception_for(ErrorKind kind) {
  if (kind == ErrorKind::invalid_argument) return PyExc_ValueError;
  if (kind == ErrorKind::file) return PyExc_OSError;
  return kind == ErrorKind::wrong_type ? PyExc_TypeError : PyExc_RuntimeError;
}

void set_error(PyObject* type, const char* message) { PyErr_SetObject(type, readable(message).ptr()); }

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_error(exception_for(error.kind()), error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    set_error(PyExc_OSError, error.what());
  }
}

}  // namespace
}  // namespace tileweft::python

NB_MODULE(_core, module) {  // NOLINT: nanobind's macro.
  nanobind::register_exception_translator(tileweft::python::translate);
  nanobind::set_leak_warnings(false);  // A symmetric tensor that lives until the exit is never let go of.
  module.attr("version") = TILEWEFT_VERSION;
  tileweft::python::bind_attention(module);
  tileweft::python::bind_conv(module);
  tileweft::python::bind_gemm(module);
  tileweft::python::bind_moe(module);
  tileweft::python::bind_norm(module);
  tileweft::python::bind_weights(module);
  tileweft::python::bind_w4a16(module);
  tileweft::python::bind_world(module);
  tileweft::python::bind_collectives(module);
  tileweft::python::bind_parallel_gemm(module);
  tileweft::python::bind_decode(module);
  tileweft::python::bind_sampling(module);
}
