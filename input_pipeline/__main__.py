from input_pipeline._src.cli import main

raise SystemExit(main())
