#!/bin/sh
# Submits the latest commit of a checkout as the run "nightly", and has the team told if something is newly red.
# Run `covey login URL` once, as the user whose crontab calls this.
set -eu
checkout=$1
url=$2

git -C "$checkout" pull --quiet --ff-only
cd "$checkout"
covey run --on "$url" --name nightly --detach --quiet --notify team --notify-on newly-red >/dev/null
