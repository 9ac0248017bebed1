// Tasks on Boost.Context fibers, which any thread may resume. `Hooks` is all that it tells a code cache.

#ifndef SKYNET_SCHEDULER_HPP
#define SKYNET_SCHEDULER_HPP

#include <atomic>
#include <boost/context/fiber.hpp>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

template <class Hooks> class Scheduler {
    struct Memory;

public:
    struct Task {
        Scheduler &scheduler;
        Task *parent;
        int64_t first, count;
        std::atomic<int64_t> sum{0};
        // Its children that have yet to end, and itself until it has parked.
        std::atomic<int> awaited{1};
        std::unique_ptr<Memory> memory{};
        boost::context::fiber fiber{}, resumer{};
    };

    using Body = std::function<int64_t(Task &)>;

    Scheduler(Hooks &hooks, Body body) : hooks_(hooks), body_(std::move(body)) {}

    // Gives the result of the first task.
    int64_t run(int threads, int64_t count) {
        push(new Task{*this, nullptr, 0, count});
        std::vector<std::thread> workers;
        while (threads-- > 0) workers.emplace_back([this] { work(); });
        for (std::thread &worker : workers) worker.join();
        return *result_;
    }

    static void spawn(Task *self, int64_t first, int64_t count) {
        self->awaited++;
        self->scheduler.push(new Task{self->scheduler, self, first, count});
    }

    // Parks until every child has ended, and gives the sum of their results.
    static int64_t join(Task *self) {
        Hooks::suspend([self] { self->resumer = std::move(self->resumer).resume(); });
        return self->sum;
    }

private:
    struct Memory {
        static constexpr size_t size = 256 << 10;
        std::unique_ptr<char[]> bytes{new char[size]};
        typename Hooks::Stack stack;

        explicit Memory(Hooks &hooks) : stack(hooks.register_stack(bytes.get(), size)) {}
    };

    // Lends a task's memory to Boost.
    struct Lender {
        char *top;

        boost::context::stack_context allocate() const {
            boost::context::stack_context context;
            context.sp = top;
            context.size = Memory::size;
            return context;
        }
        void deallocate(boost::context::stack_context &) const noexcept {}
    };

    void work() {
        [[maybe_unused]] const auto attached = hooks_.attach();
        std::vector<std::unique_ptr<Memory>> spare;
        while (Task *task = pop()) {
            if (!task->memory) {
                if (spare.empty()) spare.push_back(std::make_unique<Memory>(hooks_));
                task->memory = std::move(spare.back());
                spare.pop_back();
                start(*task);
            }
            Hooks::mount(task->memory->stack, [task] { return !(task->fiber = std::move(task->fiber).resume()); });
            if (task->fiber) {
                arrive(*task);
            } else {
                spare.push_back(std::move(task->memory));
                end(std::unique_ptr<Task>(task));
            }
        }
    }

    void start(Task &task) {
        const auto run = [this, &task](boost::context::fiber &&resumer) {
            task.resumer = std::move(resumer);
            task.sum = body_(task);
            return std::move(task.resumer);
        };
        task.fiber = boost::context::fiber(std::allocator_arg, Lender{task.memory->bytes.get() + Memory::size}, run);
    }

    void end(std::unique_ptr<Task> task) {
        if (task->parent) {
            task->parent->sum += task->sum;
            return arrive(*task->parent);
        }
        const std::lock_guard lock(mutex_);
        result_ = task->sum;
        changed_.notify_all();
    }

    void arrive(Task &task) {
        if (--task.awaited == 0) push(&task);
    }

    void push(Task *task) {
        const std::lock_guard lock(mutex_);
        ready_.push_back(task);
        changed_.notify_one();
    }

    // Gives null once the first task has ended.
    Task *pop() {
        for (;;) {
            if (const std::lock_guard lock(mutex_); result_) {
                return nullptr;
            } else if (!ready_.empty()) {
                Task *task = ready_.back();
                ready_.pop_back();
                return task;
            }
            // Declared first, so that the lock is given up before the thread wakes.
            [[maybe_unused]] const auto blocked = Hooks::block();
            std::unique_lock lock(mutex_);
            changed_.wait(lock, [this] { return result_ || !ready_.empty(); });
        }
    }

    Hooks &hooks_;
    Body body_;
    std::mutex mutex_;
    std::condition_variable changed_;
    std::vector<Task *> ready_;
    std::optional<int64_t> result_;
};

#endif
