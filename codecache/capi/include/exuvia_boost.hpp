// A stack allocator for Boost.Context, whose fibers may park inside functions that are then freed. docs/fibers.md is the manual.
//
//     boost::context::fiber fiber(std::allocator_arg, exuvia::StackAllocator(cache), work);

#ifndef EXUVIA_BOOST_HPP
#define EXUVIA_BOOST_HPP

#include <boost/context/protected_fixedsize_stack.hpp>

#include "exuvia.hpp"

namespace exuvia {

// Takes its stacks from another allocator, and adds each to the cache, which must outlive them.
template <class Source = boost::context::protected_fixedsize_stack> class StackAllocator {
public:
    explicit StackAllocator(exuvia_cache *cache, Source source = Source()) : cache_(cache), source_(std::move(source)) {}

    boost::context::stack_context allocate() {
        boost::context::stack_context stack = source_.allocate();
        const exuvia_status status = exuvia_add_fiber_stack(cache_, lowest_address(stack), stack.size);
        if (status != EXUVIA_OK) source_.deallocate(stack);
        check(status);
        return stack;
    }

    void deallocate(boost::context::stack_context &stack) noexcept {
        detail::insist(exuvia_remove_fiber_stack(cache_, lowest_address(stack)));
        source_.deallocate(stack);
    }

private:
    static const void *lowest_address(const boost::context::stack_context &stack) noexcept {
        return static_cast<const char *>(stack.sp) - stack.size;
    }

    exuvia_cache *cache_;
    Source source_;
};

} // namespace exuvia

#endif
