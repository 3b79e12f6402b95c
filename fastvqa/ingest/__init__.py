"""Turns a user's files into prepared data, and reads the predictions of other systems.

A file passes through these modules in order:

1. `documents` recognises the file's format and returns its content as flat records, singly or in `blocks`.
2. `question_files` converts them to `QuestionRows`, a column at a time, with the columns that `roles` chooses.
3. `splits` joins questions to their answers, and divides them into train, val and test.
4. `image_resolver` chooses where the features come from, and `image_keys` finds each question's image there.
5. `preparation` writes the folder, which `prepared` opens again.

`prediction_files` and `matched_predictions` use the first three steps to score another system's answers.
"""
