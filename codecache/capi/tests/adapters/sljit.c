// sljit by itself, with the constants and jumps that it changes in finished code. Only the control is built without
// `-include exuvia_sljit.h`.

#include "replacing.h"

#include <sljitLir.h>

typedef long (*function)(pause_fn pause, void *data);

// It is compiled to give zero, and then rewritten to jump past that and give its version.
static void *make(long version) {
    struct sljit_compiler *compiler = sljit_create_compiler(NULL, NULL);
    sljit_emit_enter(compiler, 0, SLJIT_ARGS2(W, W, W), 3, 2, 0, 0, 0);
    sljit_emit_op1(compiler, SLJIT_MOV, SLJIT_R0, 0, SLJIT_S1, 0);
    sljit_emit_op1(compiler, SLJIT_MOV, SLJIT_R1, 0, SLJIT_IMM, version);
    sljit_emit_icall(compiler, SLJIT_CALL, SLJIT_ARGS2(VOID, W, W), SLJIT_S0, 0);
    struct sljit_jump *jump = sljit_emit_jump(compiler, SLJIT_JUMP | SLJIT_REWRITABLE_JUMP);
    sljit_set_label(jump, sljit_emit_label(compiler));
    sljit_emit_return(compiler, SLJIT_MOV, SLJIT_IMM, 0);
    struct sljit_label *past = sljit_emit_label(compiler);
    struct sljit_const *constant = sljit_emit_const(compiler, SLJIT_R0, 0, 0);
    sljit_emit_return(compiler, SLJIT_MOV, SLJIT_R0, 0);
    void *code = sljit_generate_code(compiler);
    EXPECT(code != NULL);

    const sljit_sw offset = sljit_get_executable_offset(compiler);
    sljit_set_const(sljit_get_const_addr(constant), version, offset);
    sljit_set_jump_addr(sljit_get_jump_addr(jump), sljit_get_label_addr(past), offset);
    sljit_free_compiler(compiler);
    return code;
}

static long call(void *code, pause_fn pause, void *data) { return ((function)(uintptr_t)code)(pause, data); }

static void discard(void *code, long version) {
    (void)version;
    sljit_free_code(code, NULL);
}

int main(int count, char **arguments) {
    exuvia_config config;
    exuvia_cache *cache = NULL;
    OK(exuvia_config_init(&config, sizeof config));
    // Such a cache keeps each write aside until it has been told of its end.
    config.debuggable = count == 2;
    OK(exuvia_default_cache(&config, &cache));
    const subject functions = {cache, make, call, discard};
    replace_while_running(&functions, count, arguments);
}
