// Lets LLVM's ORC remove code while threads and fibers are inside it. It is for ELF. docs/adapters.md is the manual.
//
//     auto jit = exuvia::LLJITBuilder().create();
//
// The builder links with JITLink, and compiles position-independent code for the small code model. If you set a target
// machine of your own, choose the same. Without LLJIT, give an ObjectLinkingLayer the manager that
// exuvia::JITLinkMemoryManager::Create() makes. Do not add an EHFrameRegistrationPlugin, since the manager registers frames
// itself. The memory is LLVM's own, and does not count against the cache's capacity.
//
// - An exception object lies in the heap, where the cache does not look. If the removed code defines its type and you catch
//   it outside, call `exuvia_keep_alive(function)` after the handler, since its destructor lies in that code.
// - `deinitialize` runs static destructors at once, whoever is still inside.
// - Only references that the linker has resolved keep an object. A lazy stub or a pointer in a global does not.

#ifndef EXUVIA_LLVM_HPP
#define EXUVIA_LLVM_HPP

#include <llvm/Config/llvm-config.h>
#include <llvm/ExecutionEngine/JITLink/JITLink.h>
#include <llvm/ExecutionEngine/JITLink/JITLinkMemoryManager.h>
#include <llvm/ExecutionEngine/Orc/LLJIT.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/ExecutionEngine/Orc/TargetProcess/RegisterEHFrames.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "exuvia.hpp"

namespace exuvia {

namespace detail {

// The objects that one memory manager has linked, each known by its first address. It lives until the last has been released.
//
// An object that ORC has removed is handed to the cache only once every object that refers to it has been released, or is
// handed over with it: a thread in one of those may yet call it.
class LinkedObjects : public std::enable_shared_from_this<LinkedObjects> {
public:
    using Manager = llvm::jitlink::JITLinkMemoryManager;
    using Starts = std::set<uintptr_t>;

    LinkedObjects(exuvia_cache *cache, std::unique_ptr<Manager> source) : cache_(cache), source_(std::move(source)) {}

    Manager &source() { return *source_; }

    void add(exuvia_range memory) {
        const std::lock_guard lock(mutex_);
        objects_[memory.start].end = memory.end;
    }

    void note_references(uintptr_t start, llvm::jitlink::LinkGraph &graph) {
        const std::lock_guard lock(mutex_);
        for (const llvm::jitlink::Symbol *symbol : graph.external_symbols()) {
            const uintptr_t address = symbol->getAddress().getValue();
            auto target = objects_.upper_bound(address);
            if (target == objects_.begin() || address >= (--target)->second.end) continue;
            objects_.at(start).uses.insert(target->first);
            target->second.users.insert(start);
        }
    }

    // The unwinder must know the frames for as long as they may run, and ORC's own plug-in withdraws them at removal.
    llvm::Error finalize(uintptr_t start, Manager::FinalizedAlloc memory, llvm::ArrayRef<char> eh_frame) {
        if (!eh_frame.empty()) {
            if (llvm::Error error = llvm::orc::registerEHFrameSection(eh_frame.data(), eh_frame.size())) {
                forget(start);
                return llvm::joinErrors(std::move(error), source_->deallocate(std::move(memory)));
            }
        }
        const std::lock_guard lock(mutex_);
        objects_.at(start).memory = std::move(memory);
        objects_.at(start).eh_frame = eh_frame;
        return llvm::Error::success();
    }

    // It is false of an address that is no object's.
    bool remove(uintptr_t start) {
        const std::lock_guard lock(mutex_);
        return objects_.count(start) != 0 && removed_.insert(start).second;
    }

    // Call it before the memory is unmapped, after which another object may lie there.
    void forget(uintptr_t start) { take(start); }

    // It holds no lock while it calls the cache, which may release earlier objects.
    llvm::Error hand_over_unused() {
        const std::vector<exuvia_range> ranges = take_unused();
        if (ranges.empty()) return llvm::Error::success();
        auto *group = new Group{shared_from_this(), ranges};
        if (exuvia_adopt(cache_, ranges.data(), ranges.size(), nullptr, release, group, nullptr) != EXUVIA_OK ||
            exuvia_free(cache_, ranges.front().start) != EXUVIA_OK) {
            // The group is leaked, since its code may be running.
            return llvm::make_error<llvm::StringError>(exuvia_last_error(), llvm::inconvertibleErrorCode());
        }
        return llvm::Error::success();
    }

private:
    struct Object {
        uintptr_t end = 0;
        Manager::FinalizedAlloc memory;
        llvm::ArrayRef<char> eh_frame;
        Starts uses, users;
    };

    struct Group {
        std::shared_ptr<LinkedObjects> owner;
        std::vector<exuvia_range> ranges;
    };

    Object take(uintptr_t start) {
        const std::lock_guard lock(mutex_);
        Object object = std::move(objects_.extract(start).mapped());
        for (const uintptr_t used : object.uses) {
            if (used != start) objects_.at(used).users.erase(start);
        }
        for (const uintptr_t user : object.users) {
            if (user != start) objects_.at(user).uses.erase(start);
        }
        return object;
    }

    std::vector<exuvia_range> take_unused() {
        const std::lock_guard lock(mutex_);
        Starts unused = removed_;
        std::vector<uintptr_t> needed;
        for (const uintptr_t start : removed_) {
            const Starts &users = objects_.at(start).users;
            const auto is_removed = [&](uintptr_t user) { return removed_.count(user) != 0; };
            if (!std::all_of(users.begin(), users.end(), is_removed)) needed.push_back(start);
        }
        while (!needed.empty()) {
            const uintptr_t start = needed.back();
            needed.pop_back();
            const Starts &uses = objects_.at(start).uses;
            if (unused.erase(start) != 0) needed.insert(needed.end(), uses.begin(), uses.end());
        }
        std::vector<exuvia_range> ranges;
        for (const uintptr_t start : unused) {
            removed_.erase(start);
            ranges.push_back({start, objects_.at(start).end});
        }
        return ranges;
    }

    static void release(void *data) {
        const std::unique_ptr<Group> group(static_cast<Group *>(data));
        LinkedObjects &self = *group->owner;
        const auto report = [](llvm::Error error) { llvm::logAllUnhandledErrors(std::move(error), llvm::errs(), "exuvia: "); };
        for (const exuvia_range range : group->ranges) {
            Object object = self.take(range.start);
            const llvm::ArrayRef<char> frames = object.eh_frame;
            if (!frames.empty()) report(llvm::orc::deregisterEHFrameSection(frames.data(), frames.size()));
            report(self.source_->deallocate(std::move(object.memory)));
        }
        report(self.hand_over_unused());
    }

    exuvia_cache *cache_;
    std::unique_ptr<Manager> source_;
    std::mutex mutex_;
    std::map<uintptr_t, Object> objects_;
    // Those that ORC has removed, and the cache has not been given.
    Starts removed_;
};

} // namespace detail

// LLVM's in-process manager, but for when it frees. It registers each object's unwind information, so give its layer no
// EHFrameRegistrationPlugin.
class JITLinkMemoryManager final : public llvm::jitlink::JITLinkMemoryManager {
public:
    static llvm::Expected<std::unique_ptr<JITLinkMemoryManager>> Create(exuvia_cache *cache = default_cache()) {
        auto source = llvm::jitlink::InProcessMemoryManager::Create();
        if (!source) return source.takeError();
        auto objects = std::make_shared<detail::LinkedObjects>(cache, std::move(*source));
        return std::unique_ptr<JITLinkMemoryManager>(new JITLinkMemoryManager(std::move(objects)));
    }

    using llvm::jitlink::JITLinkMemoryManager::allocate;
    using llvm::jitlink::JITLinkMemoryManager::deallocate;

    void allocate(const llvm::jitlink::JITLinkDylib *dylib, llvm::jitlink::LinkGraph &graph, OnAllocatedFunction done) override {
        AllocResult source = objects_->source().allocate(dylib, graph);
        if (!source) return done(source.takeError());
        const exuvia_range memory = lasting_memory(graph);
        if (memory.start >= memory.end) return done(std::move(source));
        objects_->add(memory);
        done(std::make_unique<Linking>(objects_, graph, memory.start, std::move(*source)));
    }

    void deallocate(std::vector<FinalizedAlloc> allocations, OnDeallocatedFunction done) override {
        std::vector<FinalizedAlloc> empty;
        for (FinalizedAlloc &allocation : allocations) {
            if (objects_->remove(allocation.getAddress().getValue())) {
                allocation.release();
            } else {
                empty.push_back(std::move(allocation));
            }
        }
        done(llvm::joinErrors(objects_->source().deallocate(std::move(empty)), objects_->hand_over_unused()));
    }

private:
    using Objects = std::shared_ptr<detail::LinkedObjects>;

    // An object between its allocation and the end of its link. `done` may destroy it.
    class Linking final : public InFlightAlloc, detail::Immovable {
    public:
        Linking(Objects objects, llvm::jitlink::LinkGraph &graph, uintptr_t start, std::unique_ptr<InFlightAlloc> source)
            : objects_(std::move(objects)), graph_(graph), start_(start), source_(std::move(source)) {}

        // Some versions of LLVM drop a link that has failed, and do not abandon it.
        ~Linking() override {
            if (start_ != 0) abandon(llvm::consumeError);
        }

        void abandon(OnAbandonedFunction done) override {
            objects_->forget(std::exchange(start_, 0));
            std::exchange(source_, nullptr)->abandon(std::move(done));
        }

        void finalize(OnFinalizedFunction done) override {
            const uintptr_t start = std::exchange(start_, 0);
            objects_->note_references(start, graph_);
            llvm::Expected<FinalizedAlloc> memory = source_->finalize();
            if (!memory) {
                objects_->forget(start);
                return done(memory.takeError());
            }
            if (llvm::Error error = objects_->finalize(start, std::move(*memory), eh_frame())) return done(std::move(error));
            done(FinalizedAlloc(llvm::orc::ExecutorAddr(start)));
        }

    private:
        llvm::ArrayRef<char> eh_frame() const {
            const llvm::jitlink::Section *section = graph_.findSectionByName(".eh_frame");
            if (section == nullptr) return {};
            const llvm::jitlink::SectionRange range(*section);
            return {range.getStart().toPtr<const char *>(), range.getSize()};
        }

        Objects objects_;
        llvm::jitlink::LinkGraph &graph_;
        // Zero once the link has ended.
        uintptr_t start_;
        std::unique_ptr<InFlightAlloc> source_;
    };

    explicit JITLinkMemoryManager(Objects objects) : objects_(std::move(objects)) {}

    // The source lays these sections out side by side. The others are gone once the link has ended.
    static exuvia_range lasting_memory(llvm::jitlink::LinkGraph &graph) {
        exuvia_range memory{UINTPTR_MAX, 0};
        for (const llvm::jitlink::Section &section : graph.sections()) {
#if LLVM_VERSION_MAJOR >= 18
            const auto lifetime = section.getMemLifetime();
#elif LLVM_VERSION_MAJOR == 17
            const auto lifetime = section.getMemLifetimePolicy();
#else
            const auto lifetime = section.getMemDeallocPolicy();
#endif
            const llvm::jitlink::SectionRange range(section);
            if (lifetime != decltype(lifetime)::Standard || range.empty()) continue;
            memory.start = std::min<uintptr_t>(memory.start, range.getStart().getValue());
            memory.end = std::max<uintptr_t>(memory.end, range.getEnd().getValue());
        }
        return memory;
    }

    Objects objects_;
};

// Builds an LLJIT that links with JITLink, in that manager's memory.
struct LLJITBuilder : llvm::orc::LLJITBuilder {
    explicit LLJITBuilder(exuvia_cache *cache = default_cache()) {
        // As LLJIT does when it picks JITLink itself: whatever is far away is reached through a stub or a table.
        if (auto machine = llvm::orc::JITTargetMachineBuilder::detectHost()) {
            machine->setRelocationModel(llvm::Reloc::PIC_).setCodeModel(llvm::CodeModel::Small);
            setJITTargetMachineBuilder(std::move(*machine));
        } else {
            // `create` meets it again, and reports it.
            llvm::consumeError(machine.takeError());
        }
        using Layer = llvm::Expected<std::unique_ptr<llvm::orc::ObjectLayer>>;
        setObjectLinkingLayerCreator([cache](llvm::orc::ExecutionSession &session, const auto &...) -> Layer {
            auto manager = JITLinkMemoryManager::Create(cache);
            if (!manager) return manager.takeError();
            return std::make_unique<llvm::orc::ObjectLinkingLayer>(session, std::move(*manager));
        });
    }
};

} // namespace exuvia

#endif
