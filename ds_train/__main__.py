from ds_train.cli import main

main()
