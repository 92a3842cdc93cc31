"""The interface as it was released. Neither file here is ever edited by hand. To make them from a release:

git archive RELEASE train_rl.py examples -o tests/released/files.tar.gz
cp -r tests/released CHECKOUT_OF_RELEASE/tests
(cd CHECKOUT_OF_RELEASE && python -m tests.released.interface) > tests/released/interface.json
"""
