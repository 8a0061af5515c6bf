"""The former name of `elements`, until its last importers have followed."""

from arraystore.model.elements import *  # noqa: F403
