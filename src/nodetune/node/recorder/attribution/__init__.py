"""What the recorder's readings mean. Nothing here reads the node, so the controller uses it too.

`losses` says whether a reading is a loss, `switches` who ran meanwhile, and `episodes` joins losses
of one of the `causes`. `advice` has the next step for each cause. `question` reads the options of
`why`, `answer_json` has the form of its answer, and `text` puts that into words.
"""
