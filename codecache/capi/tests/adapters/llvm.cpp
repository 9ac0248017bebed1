// ORC removes C++ that clang has compiled, while it runs. It has globals, far calls and exceptions, and calls a second object.

#include "replacing.h"

#include <llvm/ExecutionEngine/JITLink/EHFrameSupport.h>
#include <llvm/IRReader/IRReader.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>
#include <sys/mman.h>

#include <array>
#include <exuvia_llvm.hpp>
#include <stdexcept>
#include <string>

extern "C" {
long host_zero;
long host_twice(long value) { return 2 * value; }
}

namespace {

namespace orc = llvm::orc;
using llvm::cantFail;

struct Version {
    orc::JITDylib *library;
    orc::ResourceTrackerSP caller, callee;
};

std::unique_ptr<orc::LLJIT> jit;
std::array<Version, LAST_VERSION + 1> versions;

void *look_up(orc::JITDylib &library, const char *name) {
#if LLVM_VERSION_MAJOR >= 15
    return cantFail(jit->lookup(library, name)).toPtr<void *>();
#else
    return reinterpret_cast<void *>(cantFail(jit->lookup(library, name)).getAddress());
#endif
}

// Now and then ORC compiles clang's bitcode itself, which takes longer than to link clang's object.
orc::ResourceTrackerSP add(orc::JITDylib &library, const std::string &name, bool as_bitcode) {
    orc::ResourceTrackerSP tracker = library.createResourceTracker();
    if (as_bitcode) {
        llvm::SMDiagnostic error;
        auto context = std::make_unique<llvm::LLVMContext>();
        auto module = llvm::parseIRFile(name + ".bc", error, *context);
        EXPECT(module != nullptr);
        module->setDataLayout(jit->getDataLayout());
        cantFail(jit->addIRModule(tracker, {std::move(module), std::move(context)}));
    } else {
        cantFail(jit->addObjectFile(tracker, std::move(*llvm::MemoryBuffer::getFile(name + ".o"))));
    }
    return tracker;
}

orc::JITDylib &new_library(const std::string &name) {
    orc::JITDylib &library = jit->getExecutionSession().createBareJITDylib(name);
    library.addGenerator(cantFail(orc::DynamicLibrarySearchGenerator::GetForCurrentProcess('\0')));
    return library;
}

void *make(long version) {
    orc::JITDylib &library = new_library(std::to_string(version));
    const bool as_bitcode = version % 100 == 1;
    versions.at(static_cast<size_t>(version)) = {&library, add(library, "caller", as_bitcode), add(library, "callee", as_bitcode)};
    *static_cast<long *>(look_up(library, "version")) = version;
    void *work = look_up(library, "work");
    EXPECT(std::abs(reinterpret_cast<intptr_t>(work) - reinterpret_cast<intptr_t>(&host_twice)) > INT32_MAX);
    return work;
}

long call(void *work, pause_fn pause, void *data) {
    try {
        reinterpret_cast<long (*)(pause_fn, void *)>(work)(pause, data);
    } catch (const std::runtime_error &error) {
        return std::stol(error.what());
    }
    return 0;
}

// In each order: the callee first, the caller first, and both at once.
void discard(void *, long version) {
    const Version old = std::exchange(versions.at(static_cast<size_t>(version)), Version());
    if (version % 3 == 1) cantFail(old.callee->remove());
    if (version % 3 != 0) cantFail(old.caller->remove());
    cantFail(jit->getExecutionSession().removeJITDylib(*old.library));
}

// The same, with LLVM's own manager and plug-in.
void use_stock_layer(orc::LLJITBuilder &builder) {
    builder.setObjectLinkingLayerCreator([](orc::ExecutionSession &session, const auto &...) {
        auto layer = std::make_unique<orc::ObjectLinkingLayer>(session);
        auto registrar = std::make_unique<llvm::jitlink::InProcessEHFrameRegistrar>();
        layer->addPlugin(std::make_unique<orc::EHFrameRegistrationPlugin>(session, std::move(registrar)));
        return layer;
    });
}

void link_with_a_missing_symbol_fails() {
    orc::JITDylib &library = new_library("incomplete");
    const orc::ResourceTrackerSP caller = add(library, "caller", false);
    jit->getExecutionSession().setErrorReporter(llvm::consumeError);
    EXPECT(llvm::errorToBool(jit->lookup(library, "work").takeError()));
}

void *outliving;

void code_outlives_its_jit() {
    outliving = make(LAST_VERSION);
    const auto destroy = [](void *, long) {
        elsewhere([] { versions.fill(Version()), jit.reset(); });
        EXPECT(reclaim_all(default_cache()) > 0);
    };
    EXPECT(call(outliving, destroy, nullptr) == LAST_VERSION);
}

} // namespace

int main(int count, char **arguments) {
    // It lies between the libraries and whatever is mapped from now on.
    const size_t heap = size_t{4} << 30;
    EXPECT(mmap(nullptr, heap, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED);
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
    exuvia::LLJITBuilder builder;
    if (is_control(count, arguments)) use_stock_layer(builder);
    jit = cantFail(builder.create());

    const subject objects{default_cache(), make, call, discard};
    replace_while_running(&objects, count, arguments);
    elsewhere(link_with_a_missing_symbol_fails);
    elsewhere(code_outlives_its_jit);
    EXPECT(reclaim_all(default_cache()) == 0);
}
