from input_pipeline._src.commands import main

raise SystemExit(main())
