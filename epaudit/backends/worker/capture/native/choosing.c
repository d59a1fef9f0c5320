// Which calls of a session are kept. It makes the same choice as choosing.py.
#include "capture.h"

Chooser new_chooser(long long most) {
    long long pairs = most / 8, first = most < 2 ? most : pairs < 2 ? 2 : pairs;
    return (Chooser){
        .first = first, .pairs = pairs, .new_shapes = most - first - 2 * pairs, .stride = 2};
}

static bool is_due(const Chooser *chooser, long long number) {
    return (number + 1) % chooser->stride < 2;
}

static bool is_known(const Chooser *chooser, uint64_t shapes) {
    for (size_t i = 0; i < chooser->shapes.size / sizeof shapes; i++)
        if (((uint64_t *)chooser->shapes.data)[i] == shapes) return true;
    return false;
}

// The numbers of earlier calls that must make way for it are added to `dropped`.
bool keeps(Chooser *chooser, long long number, uint64_t shapes, Text *dropped) {
    bool is_new = !is_known(chooser, shapes);
    if (number <= chooser->first || (is_new && chooser->new_shapes)) {
        chooser->new_shapes -= number > chooser->first;
        if (is_new) add_bytes(&chooser->shapes, &shapes, sizeof shapes);
        return true;
    }
    if (!chooser->pairs || !is_due(chooser, number)) {
        chooser->unseen += is_new;
        return false;
    }
    add_bytes(&chooser->spread, &number, sizeof number);
    long long *spread = (long long *)chooser->spread.data;
    long long count = chooser->spread.size / sizeof number;
    while (count > 2 * chooser->pairs) {
        long long left = 0;
        chooser->stride *= 2;
        for (long long i = 0; i < count; i++)
            if (is_due(chooser, spread[i]))
                spread[left++] = spread[i];
            else if (spread[i] != number)
                add_bytes(dropped, &spread[i], sizeof number);
        count = left;
    }
    chooser->spread.size = count * sizeof number;
    return is_due(chooser, number);
}
