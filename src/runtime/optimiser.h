// The order of the passes, and what planning asks about their result.
#pragma once

#include "runtime/folder.h"
#include "runtime/options.h"

namespace ortmlx {

// Visits a tape and then the bodies of its loops.
void for_each_tape(Tape& tape, const std::function<void(Tape&)>& visit);

void optimise(Tape& tape, Folder& folder, const Options& options);

// How many of each primitive a tape runs, leaves and views aside.
std::vector<std::string> census(const Tape& tape);

// Whether the host is done with a tape before a GPU could have answered. Weights stay where products are.
bool is_light(const Tape& tape);

}  // namespace ortmlx
