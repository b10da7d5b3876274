// A double of NVRTC, built against the real nvrtc.h. It has build.py compile for the host, and its
// "machine code" is the target and the path of the result.
#include <nvrtc.h>

#include <cstring>
#include <string>

struct _nvrtcProgram {
  std::string source, image;
};

extern "C" {

void (*double_compile)(const char* source, char* path, size_t room);

nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return *count = 2, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetSupportedArchs(int* known) {
  return known[0] = 80, known[1] = 90, NVRTC_SUCCESS;
}
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  return *program = new _nvrtcProgram{source}, NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return delete *program, NVRTC_SUCCESS; }
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  char path[4096] = "";
  double_compile(program->source.c_str(), path, sizeof path);
  program->image = std::string(options[count - 1]) + " " + path;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return *size = program->image.size() + 1, NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  return strcpy(image, program->image.c_str()), NVRTC_SUCCESS;
}

}  // extern "C"
