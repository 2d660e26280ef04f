#!/bin/sh
# Makes the git repository that repository.jsonl works on: a package with a fault, and its tests.
set -e
cd "$(dirname "$0")"
[ -d project ] && exit
git init -q project
cd project
mkdir src tests
echo .venv/ > .gitignore
cat > src/slugs.py <<'END'
def slug(title):
    """A title as the last part of a web address."""
    return "-".join(title.lower().split(" "))
END
cat > tests/test_slugs.py <<'END'
import unittest

from slugs import slug


class Slug(unittest.TestCase):
    def test_two_spaces(self):
        self.assertEqual(slug("Night  Train"), "night-train")
END
git add .
git -c user.name=batchrun -c user.email= -c commit.gpgSign=false commit -qm "Add slugs"
